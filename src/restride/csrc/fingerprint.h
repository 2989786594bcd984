// What is known of a call without a look at any tensor's values or address.

#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <bit>

namespace {

bool describe(const at::Tensor& given, auto& sink) {
  if (!given.defined()) return sink.words(5, 0), true;
  const auto& tensor = *given.unsafeGetTensorImpl();
  if (tensor.is_python_dispatch() || tensor.is_nested() || tensor.layout() != c10::kStrided) return false;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const uint64_t type = uint64_t(tensor.dtype().toScalarType()), device = uint16_t(tensor.device().index());
  sink.tensor(given);
  sink.words(tensor.key_set().raw_repr(), sizes.size() << 32 | type << 16 | device);
  for (size_t axis = 0; axis < sizes.size(); ++axis) sink.words(sizes[axis], strides[axis]);
  return true;
}

// Gives `sink` each tensor among the arguments, and words for the rest. False if one has no such description.
bool describe(const c10::IValue& value, auto& sink) {
  if (value.isTensor()) {
    return describe(value.toTensor(), sink);
  } else if (value.isList()) {
    const auto items = value.toListRef();
    sink.words(1, items.size());
    for (const auto& item : items)
      if (!describe(item, sink)) return false;
  } else if (value.isInt() || value.isBool()) {
    sink.words(2 + value.isInt(), value.isInt() ? value.toInt() : value.toBool());
  } else if (value.isDouble()) {
    sink.real(std::bit_cast<uint64_t>(value.toDouble()));
  } else if (value.isString()) {
    for (const char letter : value.toStringRef()) sink.words(4, letter);
  } else {
    sink.words(5, 0);
    return value.isNone();
  }
  return true;
}

// The same words as for the list, boxed. Left to itself, the compiler calls each of a tensor's accessors.
[[gnu::flatten]] bool describe(const at::ITensorListRef& tensors, auto& sink) {
  sink.words(1, tensors.size());
  const auto all = [&](const auto& list) {
    for (const at::Tensor& tensor : list)
      if (!describe(tensor, sink)) return false;
    return true;
  };
  return tensors.isUnboxed() ? all(tensors.toUnboxed()) : all(tensors);
}

// A hash of all that routing may look at. Two calls that share one by chance only share a route, which is harmless.
struct Fingerprint {
  uint64_t hash;
  bool named = false;

  void words(uint64_t first, uint64_t second) {
    const auto product = __uint128_t(hash ^ first ^ 0xA0761D6478BD642F) * (second ^ 0x9E3779B97F4A7C15);
    hash = uint64_t(product) ^ uint64_t(product >> 64);
  }
  void real(uint64_t) { words(6, 0); }
  void tensor(const auto& tensor) {
    const auto& own = *tensor.unsafeGetTensorImpl();
    if constexpr (requires { own.has_named_tensor_meta(); }) named |= own.has_named_tensor_meta();
  }
};

// All that a plan may depend on, word for word.
struct Signature {
  std::u32string text;  // a string, for its hash and its comparison
  c10::SmallVector<const at::Tensor*, 10> tensors;

  explicit Signature(uint64_t seed) { text.reserve(128), words(seed, 0); }

  void words(uint64_t first, uint64_t second) {
    text.append({char32_t(first), char32_t(first >> 32), char32_t(second), char32_t(second >> 32)});
  }
  void real(uint64_t bits) { words(6, bits); }
  void tensor(const at::Tensor& tensor) {
    tensors.push_back(&tensor);
    words(7, tensor.has_storage() ? uint64_t(tensor.const_data_ptr()) % 16 : 0);
  }
};

}  // namespace
