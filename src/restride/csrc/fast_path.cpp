// A kernel in front of each Python override, which does with a call what Python did with its like.
// It knows no rule and no vendor: see Note [The fast path] in runtime/fast_path.py.

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat_ops.h>
#include <pthread.h>

#include <deque>

#include "beneath.h"
#include "replay.h"

extern "C" int Py_IsInitialized();  // false once the exit handlers have run

namespace {

// A slot holds the high bits of a declined call's fingerprint, and below them the number of Python's verdict.
constexpr uint64_t SLOTS = 1 << 17, VERDICTS = 1 << 10, MAX_REPLAYS = 1 << 15;  // a replay takes about 1 KiB
std::atomic<uint64_t> slots[SLOTS], calls[VERDICTS], bytes[VERDICTS], launches_made;

std::mutex replays_lock;
std::unordered_map<std::u32string, std::shared_ptr<const Replay>> replays;
Driver driver;

// Odd while Python's settings change. An answer is kept only if they stood still all through its call.
std::atomic<uint64_t> switches;

// A child must not be born with the lock in the hands of a thread that it lacks.
void unlock_replays() { replays_lock.unlock(); }
const int forks = pthread_atfork([] { replays_lock.lock(); }, unlock_replays, unlock_replays);

// What Python says of the call that this thread has passed on to it.
struct Answer {
  uint64_t declined = 0;
  std::vector<int64_t> launches;
};
thread_local Answer* answer = nullptr;

// Calls nest, and an answer must never reach the call outside.
struct Listening {
  Answer own, *outer = std::exchange(answer, &own);
  ~Listening() { answer = outer; }
};

struct Route : Place {
  c10::SafeKernelFunction original;  // what was on top before ours
  size_t arguments;
  uint64_t name_hash;
  std::optional<c10::SafeKernelFunction> python;
  std::atomic<const Layer*> passage = nullptr, fast = nullptr;
  std::atomic<uint64_t> current_seed = 0;  // of this place and the settings; 0 if the fast path is idle here

  explicit Route(const Place& place)
      : Place(place),
        original(op.getComputedKernelForDispatchKey(key)),
        arguments(op.schema().arguments().size()),
        name_hash(std::hash<std::string>{}(c10::str(op.operator_name(), key))) {}

  const c10::KernelFunction& kernel_beneath() const {
    const bool has_original = original.token_->isValid();
    if (has_original && (current_seed || !passage)) return original.kernel_;  // which spares a walk through cold memory
    if (const auto* layer = beneath(passage)) return layer->kernel;
    TORCH_CHECK_NOT_IMPLEMENTED(has_original, "PyTorch has no ", op.operator_name(), " for ", key);
    return original.kernel_;  // a device's fallback for all operators
  }

  void pass(c10::DispatchKeySet keys, c10::Stack& stack) const { kernel_beneath().callBoxed(op, keys, &stack); }

  void take(c10::DispatchKeySet keys, c10::Stack& stack) const {
    const uint64_t switched = switches, seed = current_seed;
    if (!seed) return pass(keys, stack);
    if (!Py_IsInitialized()) return pass_at_exit(keys, stack);
    const auto given = torch::jit::last(stack, arguments);
    const bool tracked = c10::isIncludedInAlias(key, c10::DispatchKey::Autograd) && is_tracked(given);
    const auto described = [&](auto& sink) {
      sink.words(tracked, at::globalContext().deterministicAlgorithms());
      return std::all_of(given.begin(), given.end(), [&](const auto& value) { return describe(value, sink); });
    };
    Fingerprint call{seed};
    if (!described(call)) return void(ask_python(keys, stack));
    // PyTorch lets no named tensor out of a Python kernel.
    if (was_declined(call.hash) || call.named) return pass(keys, stack);

    Signature signature(seed);
    described(signature);
    if (const auto replay = replay_for(signature)) {
      if (auto result = replay->run(driver, signature.tensors); result.defined()) {
        count(replay->header().verdict, replay->header().bytes);
        launches_made.fetch_add(replay->header().steps, std::memory_order_relaxed);
        torch::jit::drop(stack, arguments);
        return stack.push_back(std::move(result));
      }
    }
    const auto first = signature.tensors.empty() ? at::Tensor() : *signature.tensors[0];
    auto [declined, launches] = ask_python(keys, stack);
    if (switched % 2 || switched != switches) return;
    if (declined) slot(call.hash, 1) = slot(call.hash, 0).exchange((call.hash & -VERDICTS) | declined);
    if (launches.empty()) return;
    const auto& result = stack.back().toTensor();
    keep(std::move(signature), Replay(std::move(launches), result, result.is_same(first)));
  }

  // Boxing a thousand tensors takes a tenth as long as concatenating them, so a declined cat goes on as it came.
  at::Tensor take_cat(c10::DispatchKeySet keys, const at::ITensorListRef& tensors, int64_t dim) const {
    const uint64_t seed = current_seed;
    Fingerprint call{seed};
    call.words(0, at::globalContext().deterministicAlgorithms());
    const bool is_known = seed && Py_IsInitialized() && describe(tensors, call) && describe(c10::IValue(dim), call);
    if (!seed || (is_known && was_declined(call.hash)))
      return kernel_beneath().call<at::Tensor, const at::ITensorListRef&, int64_t>(op, keys, tensors, dim);
    c10::Stack stack{tensors, dim};
    take(keys, stack);
    return std::move(stack.back()).toTensor();
  }

 private:
  // A call may lie in either of two slots, so that two calls of one loop do not keep evicting each other.
  static std::atomic<uint64_t>& slot(uint64_t hash, int way) { return slots[hash % SLOTS ^ way]; }

  static bool was_declined(uint64_t hash) {
    for (const int way : {0, 1}) {
      const uint64_t verdict = slot(hash, way).load(std::memory_order_relaxed) ^ (hash & -VERDICTS);
      if (verdict < VERDICTS) return count(verdict, 0), true;
    }
    return false;
  }

  static void count(uint64_t verdict, uint64_t moved) {
    calls[verdict].fetch_add(1, std::memory_order_relaxed);
    if (moved) bytes[verdict].fetch_add(moved, std::memory_order_relaxed);
  }

  static std::shared_ptr<const Replay> replay_for(const Signature& signature) {
    const std::lock_guard lock(replays_lock);
    const auto found = replays.find(signature.text);
    return found == replays.end() ? nullptr : found->second;
  }

  static void keep(Signature signature, Replay replay) {
    const std::lock_guard lock(replays_lock);
    if (replays.size() >= MAX_REPLAYS) replays.clear();  // those still in use come back at once
    replays.insert_or_assign(std::move(signature.text), std::make_shared<const Replay>(std::move(replay)));
  }

  static bool is_tracked(c10::ArrayRef<c10::IValue> given) {
    return std::any_of(given.begin(), given.end(), [](const c10::IValue& value) {
      if (value.isList()) return is_tracked(value.toListRef());
      if (!value.isTensor() || !value.toTensor().defined()) return false;
      return (at::GradMode::is_enabled() && value.toTensor().requires_grad()) || value.toTensor()._fw_grad(0).defined();
    });
  }

  // See Note [Tensors at exit] in private.py. A tensor that has a second owner when Python first sees it is never freed.
  // One with a graph must be, or its inputs would die before it.
  void pass_at_exit(c10::DispatchKeySet keys, c10::Stack& stack) const {
    static std::atomic<int64_t> allowance = 256 << 20;  // bytes, so that no program runs out of memory for this
    const bool tracked = is_tracked(torch::jit::last(stack, arguments));
    pass(keys, stack);
    const auto& result = stack.back().toTensor();
    if (!tracked && result.use_count() == 1 && (allowance -= result.nbytes()) >= 0) new at::Tensor(result);
  }

  Answer ask_python(c10::DispatchKeySet keys, c10::Stack& stack) const {
    Listening listening;
    python->callBoxed(op, keys, &stack);
    return std::move(listening.own);
  }
};

// A boxed kernel that calls one of a route's methods.
template <auto method>
struct Boxed final : c10::OperatorKernel {
  const Route& route;

  explicit Boxed(const Route& route) : route(route) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, c10::Stack* stack) {
    (route.*method)(keys, *stack);
  }

  static c10::KernelFunction of(const Route& route) {
    return c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::make_unique<Boxed>(route)));
  }
};

struct CatKernel final : c10::OperatorKernel {
  const Route& route;

  explicit CatKernel(const Route& route) : route(route) {}

  at::Tensor operator()(c10::DispatchKeySet keys, const at::ITensorListRef& tensors, int64_t dim) {
    return route.take_cat(keys, tensors, dim);
  }
};

c10::KernelFunction fast_kernel_for(const Route& route) {
  if (std::is_same_v<at::_ops::cat::schema, at::Tensor(const at::ITensorListRef&, int64_t)> &&
      route.op.operator_name() == c10::OperatorName(at::_ops::cat::name, ""))
    return c10::KernelFunction::makeFromUnboxedFunctor<false, CatKernel>(std::make_unique<CatKernel>(route));
  return Boxed<&Route::take>::of(route);
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Never destroyed: at exit, the Python kernels that they hold have outlived the interpreter.
auto& routes = *new std::deque<Route>;
auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;

const Layer* put_on_top(const Route& route, c10::KernelFunction kernel, const char* description) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      route.op.operator_name(), route.key, std::move(kernel), {}, nullptr, description));
  return route.top();
}

}  // namespace

extern "C" {

void add_route(const char* name, const char* overload, const char* key) {
  routes.emplace_back(Place{c10::Dispatcher::singleton().findSchemaOrThrow(name, overload), c10::parseDispatchKey(key)});
}

// Before Python overrides the operators.
void open_passages() {
  for (auto& route : routes)
    if (!route.passage) route.passage = put_on_top(route, Boxed<&Route::pass>::of(route), "restride's passage");
}

// After it has.
void put_up() {
  for (auto& route : routes) {
    if (route.fast) continue;
    route.python = route.op.getComputedKernelForDispatchKey(route.key);
    route.fast = put_on_top(route, fast_kernel_for(route), "restride's fast path");
  }
}

void take_down() { registrations.clear(), routes.clear(); }

// Here and below, `used` has a flag for each route.
int is_any_covered(const bool* used) {
  for (const auto& route : routes)
    if (*used++ && route.top() != route.fast) return true;
  return false;
}

void begin_switch() { switches |= 1; }

// What is remembered holds only among routes with the same seed.
void end_switch(const bool* used, uint64_t seed) {
  for (auto& route : routes) {
    Fingerprint place{seed};
    place.words(route.name_hash, 0);
    route.current_seed.store(*used++ ? place.hash | 1 : 0, std::memory_order_release);
  }
  ++switches;
}

void set_driver(decltype(Driver::launch) launch, decltype(Driver::current_stream) stream) { driver = {launch, stream}; }

void declined(unsigned verdict) {
  if (answer && verdict < VERDICTS) answer->declined = verdict;
}

void served(const int64_t* launches, unsigned words) {
  if (answer && uint64_t(launches[0]) < VERDICTS) answer->launches.assign(launches, launches + words);
}

void forget() {
  for (auto& slot : slots) slot.store(0, std::memory_order_relaxed);
  const std::lock_guard lock(replays_lock);
  replays.clear();
}

uint64_t launch_count() { return launches_made; }

uint64_t call_count(unsigned verdict) { return verdict < VERDICTS ? calls[verdict].load() : 0; }

uint64_t byte_count(unsigned verdict) { return verdict < VERDICTS ? bytes[verdict].load() : 0; }
}
