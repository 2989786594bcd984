// What Python calls. See Note [The fast path] in runtime/fast_path.py.

#include <Python.h>

#include <deque>

#include "objects.h"
#include "routes.h"

namespace {

auto& routes = *new std::deque<Route>;  // never destroyed: at exit, Python's kernels have outlived the interpreter

PyObject* run(PyObject*, PyObject* const* given, Py_ssize_t) {
  try {
    return run_objects(PyLong_AsUnsignedLongLongMask(given[0]), given[1], given[2], given[3] == Py_True);
  } catch (const std::exception& error) {  // not `...`, which would also catch the end of a daemon thread
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    PyErr_SetString(PyExc_RuntimeError, own ? own->what_without_backtrace() : error.what());
    return nullptr;
  }
}

}  // namespace

extern "C" {

// Gives `run`, as a function that is quicker to call than those of ctypes.
PyObject* start(PyTypeObject* tensor, PyTypeObject* parameter, PyTypeObject* dtype, PyTypeObject* format, int offset) {
  static PyMethodDef definition{"run", reinterpret_cast<PyCFunction>(run), METH_FASTCALL};
  types = {tensor, parameter, dtype, format, offset};
  return PyCFunction_New(&definition, nullptr);
}

void set_driver(decltype(Driver::launch) launch, decltype(Driver::current_stream) stream,
                decltype(Driver::upload) upload, decltype(Driver::is_capturing) is_capturing) {
  driver = {launch, stream, upload, is_capturing};
}

void put_up(const char* name, const char* overload, const char* key) {
  routes.emplace_back(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload), c10::parseDispatchKey(key));
}

void take_down() {
  while (!routes.empty()) routes.pop_back();
}

void set_passing(bool passes) { is_passing = passes; }

// Here and below, `used` has a flag for each route.
int is_any_covered(const bool* used) {
  for (const auto& route : routes)
    if (*used++ && route.is_covered()) return true;
  return false;
}

void begin_switch() { switches |= 1; }

// What is remembered holds only among calls with the same seed.
void end_switch(const bool* used, uint64_t seed) {
  for (auto& route : routes) route.set_seed(*used++ ? seed : 0);
  ++switches;
}

int is_listening() { return Listener::is_listening(); }

void stop_listening() { Listener::stop(); }

// `result` is None for a Fallback.
void tell(const int64_t* words, unsigned length, PyObject* result) {
  if (const auto results = as_tensors(result); result == Py_None || !results.empty())
    Listener::tell(words, length, results);
}

void forget() { answers.clear(); }

uint64_t launch_count() { return launches_made; }

uint64_t call_count(unsigned verdict) { return verdict < VERDICTS ? calls_made[verdict].load() : 0; }

uint64_t byte_count(unsigned verdict) { return verdict < VERDICTS ? bytes_moved[verdict].load() : 0; }
}
