// Making again, for a call with the same signature, the launches that Python made.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "fingerprint.h"

namespace {

// Python finds these two in the vendor's libraries. Each returns 0 if it worked.
struct Driver {
  int (*launch)(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** arguments, void**);
  int (*current_stream)(int device, void** stream);
};

// As Python writes them, in 64-bit words: a header, and then steps, each followed by its pointers and its scalars.
struct Header {
  int64_t verdict, bytes, scratch_bytes, steps;
};
struct Step {
  int64_t function, programs, threads, shared_bytes, pointers, scalars;
};
struct Pointer {
  int64_t slot, offset;  // as in ir/views.py: the scratch lies below 0, the result in 0, and then the tensors
};
constexpr int LOWEST_SLOT = -3;

struct Replay {
  std::vector<int64_t> launches;
  std::vector<int64_t> shape, strides;
  at::TensorOptions options;
  c10::Allocator* allocator;
  bool in_place;

  Replay(std::vector<int64_t> launches, const at::Tensor& result, bool in_place)
      : launches(std::move(launches)),
        shape(result.sizes().vec()),
        strides(result.strides().vec()),
        options(result.options()),
        allocator(at::empty({0}, options).storage().allocator()),
        in_place(in_place) {}

  const Header& header() const { return *reinterpret_cast<const Header*>(launches.data()); }

  // Undefined, with nothing written, if Python must look at the call after all.
  at::Tensor run(const Driver& driver, c10::ArrayRef<const at::Tensor*> tensors) const {
    const c10::DeviceGuard guard(options.device());
    void* stream = nullptr;
    if (!std::all_of(tensors.begin(), tensors.end(), is_stored) || (in_place && overlaps(tensors))) return {};
    if (driver.current_stream(options.device().index(), &stream)) return {};
    const auto result = in_place ? *tensors[0] : unfilled(shape, strides, options.dtype().toScalarType());
    auto scratch = result;
    try {
      if (const auto bytes = header().scratch_bytes) scratch = unfilled({bytes}, {1}, at::kByte);
    } catch (const c10::Error&) {
      return {};  // Python finds a way with less
    }

    // The written ones come first: one that is copy-on-write then moves.
    c10::SmallVector<int64_t, 16> addresses(-LOWEST_SLOT, int64_t(scratch.mutable_data_ptr()));
    addresses.push_back(int64_t(result.mutable_data_ptr()));
    for (const auto* tensor : tensors) addresses.push_back(int64_t(tensor->const_data_ptr()));
    const auto* step = reinterpret_cast<const Step*>(&header() + 1);
    for (int64_t number = 0; number < header().steps; ++number) {
      const c10::ArrayRef<Pointer> pointers(reinterpret_cast<const Pointer*>(step + 1), step->pointers);
      const c10::ArrayRef<int64_t> scalars(reinterpret_cast<const int64_t*>(pointers.end()), step->scalars);
      c10::SmallVector<int64_t, 64> values;
      for (const auto& [slot, offset] : pointers) values.push_back(addresses[slot - LOWEST_SLOT] + offset);
      values.append(scalars.begin(), scalars.end());
      c10::SmallVector<void*, 64> places;  // a 32-bit argument is read from its word's low half
      for (auto& value : values) places.push_back(&value);
      const int status = driver.launch(reinterpret_cast<void*>(step->function), step->programs, 1, 1, step->threads, 1,
                                       1, step->shared_bytes, stream, places.data(), nullptr);
      if (status && !number) return {};  // as on a thread that has no context yet
      TORCH_CHECK(!status, "restride: the driver refused a launch with error ", status);
      step = reinterpret_cast<const Step*>(scalars.end());
    }
    return result;
  }

 private:
  // In deterministic mode `at::empty` would fill what is about to be written.
  at::Tensor unfilled(c10::IntArrayRef lengths, c10::IntArrayRef steps, at::ScalarType type) const {
    const c10::DispatchKeySet keys(options.computeDispatchKey());
    return at::detail::empty_strided_generic(lengths, steps, allocator, keys, type);
  }

  // A program may free or shrink a tensor's storage, and leave its shape.
  static bool is_stored(const at::Tensor* tensor) {
    const auto offset = tensor->storage_offset();
    return at::detail::computeStorageNbytes(tensor->sizes(), tensor->strides(), tensor->itemsize(), offset) <=
           tensor->storage().nbytes();
  }

  static bool overlaps(c10::ArrayRef<const at::Tensor*> tensors) {
    const auto start = [](const at::Tensor* tensor) { return uint64_t(tensor->const_data_ptr()); };
    const auto end = [&](const at::Tensor* tensor) {  // not `nbytes`, by which an expanded index reaches far
      return start(tensor) + at::detail::computeStorageNbytes(tensor->sizes(), tensor->strides(), tensor->itemsize());
    };
    return std::any_of(tensors.begin() + 1, tensors.end(), [&, written = tensors[0]](const at::Tensor* read) {
      return start(read) == start(written) || (start(read) < end(written) && start(written) < end(read));
    });
  }
};

}  // namespace
