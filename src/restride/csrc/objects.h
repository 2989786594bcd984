// The way in from Python: a call's arguments as objects.

#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <Python.h>

#include "answers.h"

// The header that declares this would double the time of the build.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace {

// What Python has told us of torch's objects.
struct Types {
  PyTypeObject *tensor, *parameter, *dtype, *memory_format;
  int64_t tensor_offset;  // of the C++ tensor in its object
} types;

// Null for anything else, and for a subclass, which may have its own idea of any operator.
const at::Tensor* as_tensor(PyObject* object) {
  if (Py_TYPE(object) != types.tensor && Py_TYPE(object) != types.parameter) return nullptr;
  return reinterpret_cast<const at::Tensor*>(reinterpret_cast<const char*>(object) + types.tensor_offset);
}

bool is_list(PyObject* object) { return PyList_Check(object) || PyTuple_Check(object); }

c10::ArrayRef<PyObject*> items(PyObject* list) {
  return {PySequence_Fast_ITEMS(list), size_t(PySequence_Fast_GET_SIZE(list))};
}

// Of one tensor, or of a tuple of them. None for anything else.
c10::SmallVector<const at::Tensor*, 4> as_tensors(PyObject* result) {
  c10::SmallVector<const at::Tensor*, 4> tensors;
  for (PyObject* item : PyTuple_Check(result) ? items(result) : c10::ArrayRef<PyObject*>(&result, 1))
    if (!tensors.emplace_back(as_tensor(item))) return {};
  return tensors;
}

PyObject* as_object(const Results& results) {
  if (results.size() == 1) return THPVariable_Wrap(results[0]);
  PyObject* tuple = PyTuple_New(results.size());
  for (size_t number = 0; tuple && number < results.size(); ++number) {
    if (PyObject* item = THPVariable_Wrap(results[number])) PyTuple_SET_ITEM(tuple, number, item);
    else Py_CLEAR(tuple);
  }
  return tuple;
}

class Objects : public Description {
  c10::SmallVector<PyObject*, 12> held;  // since another thread may empty a list while this one lacks the GIL

  bool hold(PyObject* object) {
    const auto* tensor = as_tensor(object);
    return tensor && (held.push_back(Py_NewRef(object)), add_tensor(*tensor));
  }

  bool add(PyObject* object, bool is_listed) {
    if (is_list(object)) {
      add_list(items(object).size());
      return !is_listed && std::ranges::all_of(items(object), [&](PyObject* item) { return add(item, true); });
    }
    if (object == Py_None) {
      add_none();
    } else if (PyBool_Check(object)) {
      add_bool(object == Py_True);
    } else if (int overflow = 0; PyLong_CheckExact(object)) {
      return add_integer(PyLong_AsLongLongAndOverflow(object, &overflow), is_listed), !overflow;
    } else if (PyFloat_CheckExact(object)) {
      add_real(PyFloat_AS_DOUBLE(object));
    } else if (PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object)) {
      add_text({static_cast<const char*>(PyUnicode_DATA(object)), size_t(PyUnicode_GET_LENGTH(object))});
    } else if (Py_TYPE(object) == types.dtype || Py_TYPE(object) == types.memory_format) {
      add_object(uint64_t(object));
    } else {
      return add_tensor_mark(), hold(object);
    }
    return true;
  }

 public:
  using Description::Description;
  ~Objects() { std::ranges::for_each(held, Py_DecRef); }

  // False if there is no describing them, or if only the dispatcher can make a tensor's memory hold its values.
  bool add_all(c10::ArrayRef<PyObject*> arguments) {
    if (!arguments.empty() && is_list(arguments[0])) {
      if (!std::ranges::all_of(items(arguments[0]), [&](PyObject* item) { return hold(item); })) return false;
      end_pieces(), arguments = arguments.slice(1);
    }
    if (!std::ranges::all_of(arguments, [&](PyObject* argument) { return add(argument, false); })) return false;
    using Key = c10::DispatchKey;
    constexpr auto usual = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
    return !tensors.empty() && !is_named && (key_set() - usual).highestFunctionalityKey() == Key::Dense;
  }
};

// Whether nothing that PyTorch does above its kernels has a say: no autograd, mode, tracer or transform.
bool is_unobserved(const Description& call) {
  const auto included = c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set;
  return included.empty() && !at::impl::torch_function_mode_enabled() && !is_tracked(call.tensors);
}

// Does what `function()` does, given that it is a call on these arguments. If `is_outermost`, the function goes through
// PyTorch, and is learnt from the call that it makes in turn.
PyObject* run_objects(uint64_t seed, PyObject* arguments, PyObject* function, bool is_outermost) {
  Objects call(seed);
  bool is_described = call.add_all(items(arguments));
  if (is_outermost) {
    is_described &= is_unobserved(call);
    call.add_bool(is_deterministic());
    call.add_object(c10::impl::tls_local_dispatch_key_set().excluded_.raw_repr());  // autocast
  }
  std::optional<Attempt> attempt;
  if (is_described) {
    const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(), PyEval_RestoreThread);
    attempt.emplace(call);
  }
  if (attempt && attempt->is_served()) {
    const at::Tensor& first = attempt->results[0];
    if (is_outermost && attempt->answer->job->writes_in_place()) first.unsafeGetTensorImpl()->bump_version();
    Listener::overhear(call, attempt->answer, &first);
    return as_object(attempt->results);
  }
  PyObject* result;
  const at::Tensor* first = nullptr;
  std::shared_ptr<const Answer> answer;
  {
    Listener listener(attempt && !attempt->answer ? &call : nullptr);
    if ((result = PyObject_CallNoArgs(function))) {
      if (const auto results = as_tensors(result); !results.empty()) first = results[0];
      answer = listener.learn(first, is_outermost);
    }
  }
  Listener::overhear(call, answer, first);
  return result;
}

}  // namespace
