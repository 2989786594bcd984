// A concat's inputs in a few numbers. The twin of ops/pieces.py, which has Note [Pieces].

#pragma once

#include <ATen/core/Tensor.h>

namespace {

using Numbers = c10::SmallVector<int64_t, 48>;
using Tensors = c10::ArrayRef<const at::Tensor*>;

constexpr uint64_t VECTOR_BYTES = 16;

// As `const_data_ptr`, but it also takes a tensor whose storage is missing or freed.
uint64_t address_of(const c10::TensorImpl& tensor) {
  if (!tensor.numel()) return 0;
  const auto* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  return (storage ? uint64_t(storage->data_ptr_.get()) : 0) + tensor.storage_offset() * tensor.dtype().itemsize();
}

class Pieces {
  static constexpr size_t LISTED = 8;
  enum Kind { MIXED, STRIDED, MATRICES };

  struct Piece {
    int64_t width = 0, pitch = 0;
    bool is_matrix = true;
  };

  Tensors inputs;
  int64_t rank, axis;
  bool channels_last;

  Piece piece_of(const c10::TensorImpl& tensor) const {
    if (!tensor.numel()) return {};
    const int64_t *shape = tensor.sizes().data(), *strides = tensor.strides().data();
    Piece piece{1};
    int64_t rows = 1;
    bool is_inner = true;
    for (int64_t place = rank - 1; place >= 0; --place) {
      const int64_t own = !channels_last || !place ? place : place == rank - 1 ? 1 : place + 1;
      if (!is_inner && rows == 1 && shape[own] > 1) piece.pitch = strides[own];
      piece.is_matrix &= shape[own] == 1 || strides[own] == (is_inner ? piece.width : rows * piece.pitch);
      (is_inner ? piece.width : rows) *= shape[own];
      is_inner &= own != axis;
    }
    const int64_t size = tensor.dtype().itemsize();
    return {piece.width * size, piece.pitch * size, piece.is_matrix};
  }

  bool is_like_first(const c10::TensorImpl& tensor) const {
    const auto& first = *inputs[0]->unsafeGetTensorImpl();
    if (tensor.dtype() != first.dtype() || tensor.device() != first.device() || tensor.dim() != rank) return false;
    for (int64_t own = 0; own < rank; ++own)
      if (own != axis && tensor.sizes()[own] != first.sizes()[own]) return false;
    return true;
  }

 public:
  Pieces(Tensors inputs, int64_t dim)
      : inputs(inputs),
        rank(inputs[0]->dim()),
        axis(dim < 0 ? dim + rank : dim),
        channels_last(std::all_of(inputs.begin(), inputs.end(), [](const at::Tensor* tensor) {
          return tensor->suggest_memory_format() != at::MemoryFormat::Contiguous;
        })) {}

  [[gnu::flatten]] void summarize(Numbers& into) const {
    int64_t nbytes = 0, length = 0, excess = 0, max_pitch = 0, min_width = INT64_MAX;
    int64_t start = 0, starts[LISTED] = {}, pitches[LISTED] = {};
    Kind kind = 0 <= axis && axis < rank ? MATRICES : MIXED;
    for (size_t number = 0; number < inputs.size(); ++number) {
      const auto& tensor = *inputs[number]->unsafeGetTensorImpl();
      nbytes += tensor.numel() * tensor.dtype().itemsize();
      if (kind == MIXED || !is_like_first(tensor)) {
        kind = MIXED;
        continue;
      }
      const Piece piece = piece_of(tensor);
      if (!piece.is_matrix) kind = STRIDED;
      if (piece.width) excess |= address_of(tensor) | piece.width | piece.pitch;
      if (number < LISTED) starts[number] = start, pitches[number] = piece.pitch;
      start += piece.width, length += tensor.sizes()[axis];
      max_pitch = std::max(max_pitch, piece.pitch), min_width = std::min(min_width, piece.width);
    }
    into.append({int64_t(inputs.size()), nbytes});
    if (kind == MIXED) return into.append(6 + 2 * LISTED, 0);
    std::fill(starts + std::min(inputs.size(), LISTED), starts + LISTED, start);
    into.append({kind, length, channels_last, int64_t(excess % VECTOR_BYTES), max_pitch, min_width});
    into.append(starts, starts + LISTED), into.append(pitches, pitches + LISTED);
  }

  [[gnu::flatten]] std::vector<int64_t> table(int64_t columns) const {
    const size_t height = inputs.size() + 1;
    std::vector<int64_t> cells(columns * height);
    for (size_t number = 0; number < inputs.size(); ++number) {
      const auto& tensor = *inputs[number]->unsafeGetTensorImpl();
      const Piece piece = piece_of(tensor);
      int64_t* const row = cells.data() + number;
      row[0] = address_of(tensor);
      row[height + 1] = row[height] + piece.width;
      row[2 * height] = piece.pitch;
      for (int64_t own = 0; own < columns - 3; ++own)
        row[(3 + own) * height] = tensor.strides()[own] * tensor.dtype().itemsize();
    }
    return cells;
  }
};

}  // namespace
