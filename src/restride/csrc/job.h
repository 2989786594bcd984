// Allocating a call's result and its scratch, and launching. The twin of runtime/launcher.py.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "description.h"
#include "formula.h"

namespace {

// Python finds these in the vendor's libraries. Each returns 0 if it worked.
struct Driver {
  int (*launch)(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** arguments, void**);
  int (*current_stream)(int device, void** stream);
  int (*upload)(uint64_t target, const void* source, size_t bytes, void* stream);
  int (*is_capturing)(void* stream, int* answer);
} driver;

// Here and below, a number that depends on sizes is the register that holds it.
struct Pointer {
  int32_t slot, offset;  // as in ir/views.py: the scratch lies below 0, the result in 0, and then the inputs

  explicit Pointer(Reader& words) : slot(words.next()), offset(words.next()) {}
};

struct Launch {
  int64_t function, threads, shared_bytes, programs;
  std::vector<Pointer> pointers;
  std::vector<int32_t> scalars;

  explicit Launch(Reader& words)
      : function(words.next()),
        threads(words.next()),
        shared_bytes(words.next()),
        programs(words.next()),
        pointers(words.list<Pointer>()),
        scalars(words.list<int32_t>()) {}
};

class Job {
  // Triton appends pointers to scratch of its own: two so far, and null where unused. The driver ignores any more.
  static constexpr size_t SPARE_ARGUMENTS = 4;
  static constexpr size_t INLINE_COPY_BYTES = 64 << 10;  // so short a copy rides in the command stream, and never waits

  enum Written { NEW, FIRST, LAST } written;  // of the call's tensors
  int64_t least_bytes, scratch_bytes, table_columns;
  std::vector<int64_t> shape, strides, measure;
  std::vector<Launch> launches;
  at::TensorOptions options;
  c10::Allocator* allocator;

 public:
  // `example` is a result of Python's.
  Job(Reader& words, const at::Tensor& example)
      : written(Written(words.next())),
        least_bytes(words.next()),
        scratch_bytes(words.next()),
        table_columns(words.next()),
        shape(words.list()),
        strides(words.list()),
        measure(words.list()),
        launches(words.list<Launch>()),
        options(example.options()),
        allocator(at::empty({0}, options).storage().allocator()) {}

  bool writes_in_place() const { return written != NEW; }
  int64_t bytes(const Registers& values) const { return values[least_bytes]; }

  // Undefined, with nothing written, if Python must look at the call after all.
  at::Tensor run(const Description& call, const Registers& values, std::atomic<uint64_t>& launches_made) const {
    const Tensors all = call.tensors, inputs = all.slice(0, all.size() - (written == LAST));
    const c10::DeviceGuard guard(options.device());
    void* stream = nullptr;
    if (!std::all_of(all.begin(), all.end(), is_stored) || driver.current_stream(options.device().index(), &stream))
      return {};
    // A graph would replay the copy of a table from host memory that has since been reused, and can wait for no count.
    if (int capturing = 0;
        (table_columns || !measure.empty()) && (driver.is_capturing(stream, &capturing) || capturing))
      return {};
    Numbers lengths = looked_up(shape, values);
    at::Tensor result, scratch;
    if (written != NEW) {
      result = written == FIRST ? *all.front() : *all.back();
      if (overlaps(result, inputs.slice(written == FIRST))) return {};
    }
    try {
      if (written == NEW && measure.empty()) result = unfilled(lengths, looked_up(strides, values), options.dtype());
      if (values[scratch_bytes]) scratch = unfilled({values[scratch_bytes]}, {1}, caffe2::TypeMeta::Make<uint8_t>());
    } catch (const c10::Error&) {
      return {};  // Python finds a way with less, or says what is missing
    }

    // Taken first: a tensor that is copy-on-write then moves.
    int64_t places[] = {address_to_write(scratch), address_to_write(result)};
    if (table_columns && !upload(call.as_pieces().table(table_columns), places[0], stream)) return {};
    for (const auto& launch : launches) {
      if (!measure.empty() && &launch == &launches.back()) {
        const int64_t rows = scratch.view(at::kLong)[values[measure[0]] / 8].item<int64_t>();  // which waits
        lengths[0] = rows * values[measure[1]] / (values[strides[0]] * int64_t(options.dtype().itemsize()));
        result = unfilled(lengths, looked_up(strides, values), options.dtype());
        if (!result.numel()) break;
        places[1] = address_to_write(result);
      }
      c10::SmallVector<int64_t, 64> arguments;
      for (const auto& [slot, offset] : launch.pointers) {
        // A concat's kernel has pointers to spare, which it never follows.
        const auto* input = slot > 0 ? inputs[std::min<size_t>(slot, inputs.size()) - 1] : nullptr;
        arguments.push_back((input ? address_of(*input->unsafeGetTensorImpl()) : places[slot == 0]) + values[offset]);
      }
      for (const auto scalar : launch.scalars) arguments.push_back(values[scalar]);
      arguments.append(SPARE_ARGUMENTS, 0);
      c10::SmallVector<void*, 64> pointers;  // a 32-bit argument is read from its word's low half
      for (auto& argument : arguments) pointers.push_back(&argument);
      const int status = driver.launch(reinterpret_cast<void*>(launch.function), values[launch.programs], 1, 1,
                                       launch.threads, 1, 1, launch.shared_bytes, stream, pointers.data(), nullptr);
      if (status && &launch == &launches.front()) return {};  // as on a thread that has no context yet
      TORCH_CHECK(!status, "restride: the driver refused a launch with error ", status);
      launches_made.fetch_add(1, std::memory_order_relaxed);
    }
    return result;
  }

 private:
  static Numbers looked_up(const std::vector<int64_t>& registers, const Registers& values) {
    Numbers numbers;
    for (const auto number : registers) numbers.push_back(values[number]);
    return numbers;
  }

  // In deterministic mode `at::empty` would fill what is about to be written.
  at::Tensor unfilled(c10::IntArrayRef lengths, c10::IntArrayRef steps, caffe2::TypeMeta type) const {
    const c10::DispatchKeySet keys(options.computeDispatchKey());
    return at::detail::empty_strided_generic(lengths, steps, allocator, keys, type.toScalarType());
  }

  static int64_t address_to_write(const at::Tensor& tensor) {
    return tensor.defined() ? int64_t(tensor.mutable_data_ptr()) : 0;
  }

  static bool upload(const std::vector<int64_t>& table, uint64_t target, void* stream) {
    const auto* source = reinterpret_cast<const char*>(table.data());
    for (size_t done = 0, bytes = table.size() * 8; done < bytes; done += INLINE_COPY_BYTES)
      if (driver.upload(target + done, source + done, std::min(bytes - done, INLINE_COPY_BYTES), stream)) return false;
    return true;
  }

  // Not `nbytes`, by which an expanded index reaches far.
  static uint64_t extent(const c10::TensorImpl& tensor) {
    int64_t last = 0;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) last += (tensor.sizes()[axis] - 1) * tensor.strides()[axis];
    return tensor.numel() ? (last + 1) * tensor.dtype().itemsize() : 0;
  }

  // A program may free or shrink a tensor's storage, and leave its shape.
  [[gnu::flatten]] static bool is_stored(const at::Tensor* given) {
    const auto& tensor = *given->unsafeGetTensorImpl();
    const uint64_t bytes = extent(tensor);
    return !bytes || tensor.storage_offset() * tensor.dtype().itemsize() + bytes <= tensor.storage().nbytes();
  }

  static bool overlaps(const at::Tensor& written, Tensors inputs) {
    const uint64_t start = address_of(*written.unsafeGetTensorImpl()),
                   end = start + extent(*written.unsafeGetTensorImpl());
    return std::any_of(inputs.begin(), inputs.end(), [&](const at::Tensor* input) {
      const uint64_t own = address_of(*input->unsafeGetTensorImpl());
      return own == start || (own < end && start < own + extent(*input->unsafeGetTensorImpl()));
    });
  }
};

}  // namespace
