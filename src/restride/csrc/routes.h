// The way in from PyTorch's dispatcher: a kernel in front of each Python override.
// The dispatcher's lists of kernels are private, hence -fno-access-control.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat_ops.h>
#include <Python.h>

#include "answers.h"

namespace {

bool describe(const c10::IValue& value, Description& call, bool is_listed = false) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    const bool is_sparse = tensor.key_set().has_any(c10::sparse_ks | c10::sparse_csr_ks);
    return call.add_tensor_mark(), is_sparse ? call.add_sparse(tensor) : call.add_tensor(tensor);
  }
  if (value.isList()) {
    call.add_list(value.toListRef().size());
    for (const auto& item : value.toListRef())
      if (!describe(item, call, true)) return false;
  } else if (value.isBool()) {
    call.add_bool(value.toBool());
  } else if (value.isInt()) {
    call.add_integer(value.toInt(), is_listed);
  } else if (value.isDouble()) {
    call.add_real(value.toDouble());
  } else if (value.isString()) {
    call.add_text(value.toStringRef());
  } else {
    call.add_none();
    return value.isNone() || value.isTensor();
  }
  return true;
}

// A concat's inputs.
bool describe(const at::ITensorListRef& tensors, Description& call) {
  const auto add_all = [&](const auto& list) {
    for (const at::Tensor& tensor : list)
      if (!tensor.defined() || !call.add_tensor(tensor)) return false;
    return call.end_pieces(), call.is_concat();
  };
  return tensors.isUnboxed() ? add_all(tensors.toUnboxed()) : add_all(tensors);
}

using Layer = c10::impl::AnnotatedKernel;  // each registration at an operator's dispatch key adds one on top

thread_local bool is_passing = false;  // the next call comes from Python's kernel, for whatever lies beneath that

// Note [Putting up]
// The fast path may be built in mid-run, and the dispatcher has no lock against readers: one may get the function of
// the old kernel and the functor of the new, or the reverse. So ours keeps the functor of Python's, and only finds its
// route by that.
class Route {
  static constexpr size_t BUCKETS = 509;
  static constexpr uint64_t UNSET = -1;
  static inline std::atomic<const Route*> buckets[BUCKETS];

  const c10::OperatorHandle op;
  const c10::DispatchKey key;
  const size_t place = std::hash<std::string>{}(c10::str(op.operator_name(), key));  // the same if it is put up again
  const size_t arguments = op.schema().arguments().size();
  const size_t returns = op.schema().returns().size();
  const bool is_above_autograd = c10::isIncludedInAlias(key, c10::DispatchKey::Autograd);
  const bool is_concat = op.operator_name().name == at::_ops::cat::name;
  const Layer* const python = top();
  const c10::SafeKernelFunction original{find_beneath(), "", nullptr};  // which spares a walk through cold memory
  const Route* const next = bucket(functor()).load();
  const Layer* own;
  // Stands for the settings. It is 0 if the fast path is idle here, and until it is set every call is for Python.
  std::atomic<uint64_t> seed = UNSET;
  c10::RegistrationHandleRAII registration = put_up();

 public:
  // Python's kernel must be on top.
  Route(const c10::OperatorHandle& op, c10::DispatchKey key) : op(op), key(key) {}
  ~Route() { bucket(functor()) = next; }  // so the last must go first

  void set_seed(uint64_t settings) { seed = settings; }
  bool is_covered() const { return top() != own; }

 private:
  const auto& layers_by_key() const { return op.operatorDef_->op.kernels_; }
  const Layer* top() const { return &layers_by_key().at(key).front(); }
  const c10::OperatorKernel* functor() const { return python->kernel.boxed_kernel_func_.functor_.get(); }

  static std::atomic<const Route*>& bucket(const c10::OperatorKernel* functor) {
    return buckets[size_t(functor) % BUCKETS];
  }

  static const Route& of(const c10::OperatorKernel* functor) {
    const Route* route = bucket(functor).load(std::memory_order_acquire);
    while (route->functor() != functor) route = route->next;
    return *route;
  }

  c10::RegistrationHandleRAII put_up() {
    struct Silence final : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    c10::KernelFunction kernel = python->kernel;
    kernel.boxed_kernel_func_.boxed_kernel_func_ = [](auto* functor, auto&, auto keys, auto* stack) {
      of(functor).take(keys, *stack);
    };
    // Boxing a thousand tensors takes a tenth as long as concatenating them.
    if (is_concat && op.operator_name().overload_name.empty() &&
        std::is_same_v<at::_ops::cat::schema, at::Tensor(const at::ITensorListRef&, int64_t)>)
      kernel.unboxed_kernel_func_ = reinterpret_cast<void*>(take_unboxed);
    bucket(functor()) = this;
    auto handle =
        c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, kernel, {}, nullptr, "restride's fast path");
    own = top();
    return handle;
  }

  // In the dispatcher's order: the next layer, a kernel that stands for several keys, and a device's for all operators.
  const c10::KernelFunction* find_beneath() const {
    const auto& layers = layers_by_key().at(key);
    auto layer = std::find_if(layers.begin(), layers.end(), [&](const Layer& one) { return &one == python; });
    if (layer != layers.end() && ++layer != layers.end()) return &layer->kernel;
    using Key = c10::DispatchKey;
    for (const auto alias : {Key::CompositeExplicitAutogradNonFunctional, Key::CompositeExplicitAutograd,
                             Key::CompositeImplicitAutograd, Key::Autograd}) {
      const auto found = layers_by_key().find(alias);
      if (found != layers_by_key().end() && c10::isIncludedInAlias(key, alias)) return &found->second.front().kernel;
    }
    return &c10::Dispatcher::singleton().backendFallbackKernels_[c10::getDispatchTableIndexForDispatchKey(key)].kernel;
  }

  // The kernel that would take the call if ours were not there, whatever other libraries have done since.
  const c10::KernelFunction& beneath() const {
    const auto& kernel = original.token_->isValid() ? original.kernel_ : *find_beneath();
    TORCH_CHECK_NOT_IMPLEMENTED(kernel.isValid(), "PyTorch has no ", op.operator_name(), " for ", key);
    return kernel;
  }

  void begin(Description& call) const { call.add_object(place), call.add_bool(is_deterministic()); }

  void take(c10::DispatchKeySet keys, c10::Stack& stack) const {
    const uint64_t current = seed;
    if (std::exchange(is_passing, false) || !current) return beneath().callBoxed(op, keys, &stack);
    const auto given = torch::jit::last(stack, arguments);
    Description call(current);
    begin(call);
    bool is_described = !is_concat || describe(at::ITensorListRef(given[0].toTensorList()), call);
    for (size_t number = is_concat; is_described && number < arguments; ++number)
      is_described = describe(given[number], call);
    if (!Py_IsInitialized()) return pass_at_exit(keys, stack, is_described && !is_tracked(call.tensors));
    if (!is_described || current == UNSET) return ask_python(keys, stack, nullptr);
    if (call.is_named) return beneath().callBoxed(op, keys, &stack);  // PyTorch lets none out of a Python kernel
    if (is_above_autograd) call.add_bool(is_tracked(call.tensors));

    Attempt attempt(call);
    if (attempt.is_fallback()) return beneath().callBoxed(op, keys, &stack);
    if (!attempt.is_served()) return ask_python(keys, stack, attempt.answer ? nullptr : &call);
    torch::jit::drop(stack, arguments);
    for (auto& result : attempt.results) stack.push_back(std::move(result));
  }

  static at::Tensor take_unboxed(c10::OperatorKernel* functor, c10::DispatchKeySet keys,
                                 const at::ITensorListRef& tensors, int64_t dim) {
    const Route& route = of(functor);
    const auto pass = [&] {
      return route.beneath().call<at::Tensor, const at::ITensorListRef&, int64_t>(route.op, keys, tensors, dim);
    };
    const uint64_t current = route.seed;
    if (!current) return pass();
    if (Description call(current); route.begin(call), Py_IsInitialized() && describe(tensors, call) && !call.is_named) {
      call.add_integer(dim, false);
      Attempt attempt(call);
      if (attempt.is_fallback()) return pass();
      if (attempt.is_served()) return std::move(attempt.results[0]);
    }
    c10::Stack stack{tensors, dim};
    route.take(keys, stack);
    return std::move(stack.back()).toTensor();
  }

  void ask_python(c10::DispatchKeySet keys, c10::Stack& stack, Description* call) const {
    // The description points into the stack, so Python gets a copy to consume.
    const auto given = torch::jit::last(stack, arguments);
    c10::Stack copy(given.begin(), given.end());
    Listener listener(call);
    python->kernel.callBoxed(op, keys, &copy);
    listener.learn(copy.front().isTensor() ? &copy.front().toTensor() : nullptr, !is_above_autograd);
    torch::jit::drop(stack, arguments);
    std::move(copy.begin(), copy.end(), std::back_inserter(stack));
  }

  // See Note [Tensors at exit] in private.py. A tensor that has a second owner when Python first sees it is never
  // freed. One with a graph must be, or its inputs would die before it.
  void pass_at_exit(c10::DispatchKeySet keys, c10::Stack& stack, bool has_no_graph) const {
    static std::atomic<int64_t> allowance = 256 << 20;  // bytes, so that no program runs out of memory for this
    beneath().callBoxed(op, keys, &stack);
    for (const auto& value : torch::jit::last(stack, returns)) {
      const auto& result = value.toTensor();
      const bool is_new = result.defined() && result.has_storage() && result.use_count() == 1;
      if (has_no_graph && is_new && (allowance -= result.nbytes()) >= 0) new at::Tensor(result);
    }
  }
};

}  // namespace
