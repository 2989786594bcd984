// What is known of a call without a look at any tensor's values, as runtime/signature.py knows it.

#pragma once

#include <bit>

#include "pieces.h"

// Of ATen/Context.h, which would be a third of the build's time.
void* global_context() asm("_ZN2at13globalContextEv");
bool deterministic_algorithms(const void* context) asm("_ZNK2at7Context23deterministicAlgorithmsEv");

namespace {

bool is_deterministic() { return deterministic_algorithms(global_context()); }

// An answer holds for the calls of one form whose sizes pass its guards.
class Description {
  enum Mark : int64_t { NONE, TENSOR, LIST, BOOL, INTEGER, REAL, TEXT, OBJECT };

  static constexpr size_t MAX_SPARSE = 3;

  uint64_t keys = 0;
  size_t pieces = 0;  // if a concat, the number of its inputs, which are the first tensors
  Numbers options, amounts, integers, reals;
  c10::SmallVector<at::Tensor, MAX_SPARSE> stored_values;

 public:
  c10::SmallVector<const at::Tensor*, 12> tensors;
  bool is_named = false;

  // These are made by `spell_out`.
  Numbers form;
  Numbers sizes;        // the tensors' shapes and strides, then the integers in lists, and then the other integers
  Numbers particulars;  // alignments and real numbers, on which launches depend, and handing a call back does not

  explicit Description(uint64_t seed) : options{int64_t(seed)} {}

  // False if no description would do it justice.
  [[gnu::flatten]] bool add_tensor(const at::Tensor& given) {
    const auto& tensor = *given.unsafeGetTensorImpl();
    if (tensor.is_python_dispatch() || tensor.is_nested() || tensor.layout() != c10::kStrided) return false;
    if (tensor.has_symbolic_sizes_strides()) return false;
    [&](const auto& any) {  // named tensors are gone from torch 2.14
      if constexpr (requires { any.has_named_tensor_meta(); }) is_named |= any.has_named_tensor_meta();
    }(tensor);
    keys |= tensor.key_set().raw_repr();
    tensors.push_back(&given);
    return true;
  }

  // As its values, which is enough to know a call that is too small. Python has a part in all that are served.
  bool add_sparse(const at::Tensor& given) {
    if (given.unsafeGetTensorImpl()->is_python_dispatch() || stored_values.size() == MAX_SPARSE) return false;
    add_object(uint64_t(given.layout()));
    return add_tensor(stored_values.emplace_back(given.is_sparse() ? given._values() : given.values()));
  }

  void add_tensor_mark() { options.push_back(TENSOR); }
  void end_pieces() { pieces = tensors.size(); }
  void add_none() { options.push_back(NONE); }
  void add_list(size_t length) { options.append({LIST, int64_t(length)}); }
  void add_bool(bool value) { options.append({BOOL, value}); }
  void add_integer(int64_t value, bool is_listed) {
    options.push_back(INTEGER), (is_listed ? amounts : integers).push_back(value);
  }
  void add_real(double value) { options.push_back(REAL), reals.push_back(std::bit_cast<int64_t>(value)); }
  void add_object(uint64_t identity) { options.append({OBJECT, int64_t(identity)}); }

  void add_text(std::string_view text) {
    options.append({TEXT, int64_t(text.size())});
    for (size_t first = 0; first < text.size(); first += 8)
      text.copy(reinterpret_cast<char*>(&options.emplace_back(0)), 8, first);
  }

  bool is_concat() const { return pieces; }
  c10::DispatchKeySet key_set() const { return {c10::DispatchKeySet::RAW, keys}; }
  Pieces as_pieces() const { return {Tensors(tensors).slice(0, pieces), integers[0]}; }

  // A concat has a summary, and unless `each_piece` only its first input is spelt out.
  void spell_out(bool each_piece) {
    form = options, particulars = reals;
    form.append({int64_t(keys), each_piece});
    sizes.clear();
    for (size_t number = 0; number < tensors.size(); ++number) {
      const auto& tensor = *tensors[number]->unsafeGetTensorImpl();
      const auto device = tensor.device();
      const int64_t type = int64_t(tensor.dtype().toScalarType());
      form.push_back(tensor.dim() << 32 | type << 24 | int64_t(device.type()) << 16 | uint16_t(device.index()));
      sizes.append(tensor.sizes().begin(), tensor.sizes().end());
      sizes.append(tensor.strides().begin(), tensor.strides().end());
      if (number < pieces && !each_piece) number = pieces - 1;
      else particulars.push_back(address_of(tensor) % VECTOR_BYTES);
    }
    if (pieces && integers.empty()) integers.push_back(0);  // the default axis
    if (pieces && amounts.empty()) as_pieces().summarize(amounts);
    sizes.append(amounts), sizes.append(integers);
  }
};

}  // namespace
