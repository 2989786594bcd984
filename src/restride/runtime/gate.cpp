// A kernel in front of each Python override, which sends a call to PyTorch's own if Python has declined its like.
// It knows no operator: see Note [The gate] in gate.py.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace {

// A slot holds the high bits of a call's fingerprint, and below them the number of Python's verdict on it.
constexpr uint64_t SLOTS = 1 << 17, VERDICTS = 1 << 10;
std::atomic<uint64_t> slots[SLOTS], hits[VERDICTS];

// The call that this thread is asking Python about.
struct Fingerprint;
thread_local const Fingerprint* asking = nullptr;

// Of all that routing may look at: a tensor's offset only within a vector, and not addresses, values
// of tensors, or floating-point arguments.
struct Fingerprint {
  uint64_t high, low;
  bool complete = true, named = false;

  void add(uint64_t word) {
    const auto product = static_cast<__uint128_t>(high ^ word) * 0x9E3779B97F4A7C15;
    high = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    low += high;
  }

  void add_tensor(const auto& tensor) {
    if (tensor.is_python_dispatch() || tensor.is_nested() || tensor.layout() != c10::kStrided) {
      complete = false;
      return;
    }
    if constexpr (requires { tensor.has_named_tensor_meta(); }) named |= tensor.has_named_tensor_meta();
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    add(tensor.key_set().raw_repr()), add(tensor.storage_offset() % 16);
    add(sizes.size() << 32 | uint64_t(tensor.dtype().toScalarType()) << 16 | uint16_t(tensor.device().index()));
    for (size_t axis = 0; axis < sizes.size(); ++axis) add(sizes[axis]), add(strides[axis]);
  }

  void add_argument(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      add_tensor(*value.toTensor().unsafeGetTensorImpl());
    } else if (value.isList()) {
      add(value.toListRef().size());
      for (const auto& item : value.toListRef()) add_argument(item);
    } else if (value.isInt() || value.isBool()) {
      add(1), add(value.isInt() ? value.toInt() : value.toBool());
    } else if (value.isString()) {
      add(std::hash<std::string>{}(value.toStringRef()));
    } else {
      add(2 + value.isNone());
      complete &= value.isNone() || value.isTensor() || value.isDouble() || value.isComplexDouble();
    }
  }

  // A call may lie in either of two slots, so that two calls of one loop do not keep evicting each other.
  std::atomic<uint64_t>& slot(int way) const { return slots[low % SLOTS ^ way]; }
};

struct Place {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  c10::SafeKernelFunction stock;
};

struct Route {
  c10::SafeKernelFunction stock, python;
  size_t arguments;
  uint64_t seed;
};

bool try_stock(const Route& route, const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  try {
    route.stock.callBoxed(op, keys, stack);
    return true;
  } catch (const c10::Error& error) {
    // The kernel beneath has been removed, and Python will fetch what is there now.
    if (error.msg().find("has been invalidated") == std::string::npos) throw;
    return false;
  }
}

struct Gate final : c10::OperatorKernel {
  std::shared_ptr<const Route> shared;

  explicit Gate(Route route) : shared(std::make_shared<const Route>(std::move(route))) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto route = shared;  // the gate may be removed during the call
    Fingerprint call{route->seed, 0};
    call.add(at::globalContext().deterministicAlgorithms());
    for (auto value = stack->end() - route->arguments; value != stack->end(); ++value) call.add_argument(*value);

    for (int way = 0; way < 2 && call.complete; ++way) {
      const uint64_t verdict = call.slot(way).load(std::memory_order_relaxed) ^ (call.high & -VERDICTS);
      if (verdict >= VERDICTS) continue;
      hits[verdict].fetch_add(1, std::memory_order_relaxed);
      if (try_stock(*route, op, keys, stack)) return;
    }
    // PyTorch lets no named tensor out of a Python kernel.
    if (call.named && try_stock(*route, op, keys, stack)) return;

    struct Restore {
      const Fingerprint* outer;
      ~Restore() { asking = outer; }
    } restore{std::exchange(asking, &call)};
    route->python.callBoxed(op, keys, stack);
  }
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

std::vector<Place> places;
// Never destroyed: at exit, the Python kernels that they hold have outlived the interpreter.
auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;

}  // namespace

extern "C" {

// Before Python overrides the operator.
void note_stock(const char* name, const char* overload, int key) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  places.push_back({op, c10::DispatchKey(key), op.getComputedKernelForDispatchKey(c10::DispatchKey(key))});
}

// After it has. Verdicts hold only among gates with the same seed.
void put_up(uint64_t seed) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const auto& [op, key, stock] : std::exchange(places, {})) {
    Fingerprint own{seed, 0};
    own.add(std::hash<c10::OperatorName>{}(op.operator_name())), own.add(uint64_t(key));
    Route route{stock, op.getComputedKernelForDispatchKey(key), op.schema().arguments().size(), own.high};
    auto kernel = c10::KernelFunction::makeFromBoxedKernel(
        c10::BoxedKernel::makeFromFunctor(std::make_unique<Gate>(std::move(route))));
    registrations.push_back(c10::Dispatcher::singleton().registerImpl(
        op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "restride's gate"));
  }
}

void take_down() { places.clear(), registrations.clear(); }

// Python declines the call that it was asked about, and will decline any with the same fingerprint.
void remember(unsigned verdict) {
  if (!asking || !asking->complete || verdict >= VERDICTS) return;
  asking->slot(1) = asking->slot(0).exchange((asking->high & -VERDICTS) | verdict);
}

void forget() {
  for (auto& slot : slots) slot.store(0, std::memory_order_relaxed);
}

uint64_t hit_count(unsigned verdict) { return verdict < VERDICTS ? hits[verdict].load() : 0; }
}
