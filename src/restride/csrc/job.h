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
  int32_t slot, offset;  // as in ir/views.py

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

using Results = c10::SmallVector<at::Tensor, 4>;

struct Allocation {
  std::vector<int64_t> shape, strides;
  bool is_measured;
  caffe2::TypeMeta type;

  explicit Allocation(Reader& words) : shape(words.list()), strides(words.list()), is_measured(words.next()) {}
};

class Job {
  // Triton appends pointers to scratch of its own: two so far, and null where unused. The driver ignores any more.
  static constexpr size_t SPARE_ARGUMENTS = 4;
  static constexpr size_t INLINE_COPY_BYTES = 64 << 10;  // so short a copy rides in the command stream, and never waits

  static constexpr int32_t SCRATCH = -1, SECOND_RESULT = -3;

  enum Written { NEW, FIRST, LAST } written;  // of the call's tensors
  int64_t least_bytes, scratch_bytes, table_columns;
  std::vector<Allocation> allocations;
  std::vector<int64_t> measure;
  std::vector<Launch> launches;
  at::TensorOptions options;
  c10::Allocator* allocator;

 public:
  // `examples` are results of Python's.
  Job(Reader& words, Tensors examples)
      : written(Written(words.next())),
        least_bytes(words.next()),
        scratch_bytes(words.next()),
        table_columns(words.next()),
        allocations(words.list<Allocation>()),
        measure(words.list()),
        launches(words.list<Launch>()),
        options(examples[0]->options()),
        allocator(at::empty({0}, options).storage().allocator()) {
    for (size_t number = 0; number < allocations.size(); ++number) allocations[number].type = examples[number]->dtype();
  }

  bool writes_in_place() const { return written != NEW; }
  int64_t bytes(const Registers& values) const { return values[least_bytes]; }

  // None, with nothing written, if Python must look at the call after all.
  Results run(const Description& call, const Registers& values, std::atomic<uint64_t>& launches_made) const {
    const Tensors all = call.tensors, inputs = all.slice(0, all.size() - (written == LAST));
    const c10::DeviceGuard guard(options.device());
    void* stream = nullptr;
    if (!std::all_of(all.begin(), all.end(), is_stored) || driver.current_stream(options.device().index(), &stream))
      return {};
    // A graph would replay the copy of a table from host memory that has since been reused, and can wait for no count.
    if (int capturing = 0;
        (table_columns || !measure.empty()) && (driver.is_capturing(stream, &capturing) || capturing))
      return {};
    Results results;
    at::Tensor scratch;
    if (written != NEW) {
      results.push_back(written == FIRST ? *all.front() : *all.back());
      if (overlaps(results[0], inputs.slice(written == FIRST))) return {};
    }
    try {
      if (written == NEW)
        for (const auto& one : allocations) results.push_back(one.is_measured ? at::Tensor() : made(one, values, 0));
      if (values[scratch_bytes]) scratch = unfilled({values[scratch_bytes]}, {1}, caffe2::TypeMeta::Make<uint8_t>());
    } catch (const c10::Error&) {
      return {};  // Python finds a way with less, or says what is missing
    }

    address_to_write(results[0]);  // first, since a tensor that is copy-on-write then moves
    if (table_columns && !upload(call.as_pieces().table(table_columns), address_to_write(scratch), stream)) return {};
    for (const auto& launch : launches) {
      if (!measure.empty() && &launch == &launches[values[measure[0]]]) {
        make_to_measure(results, scratch, values);
        if (!results[0].numel()) break;
      }
      c10::SmallVector<int64_t, 64> arguments;
      for (const auto& [slot, offset] : launch.pointers) {
        // A concat's kernel has pointers to spare, which it never follows.
        const at::Tensor& buffer = slot > 0          ? *inputs[std::min<size_t>(slot, inputs.size()) - 1]
                                   : slot == SCRATCH ? scratch
                                                     : results[slot <= SECOND_RESULT ? 1 + SECOND_RESULT - slot : 0];
        arguments.push_back(address_of(*buffer.unsafeGetTensorImpl()) + values[offset]);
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
    return results;
  }

 private:
  // `rows` are for one that is made to measure.
  at::Tensor made(const Allocation& allocation, const Registers& values, int64_t rows) const {
    Numbers lengths = looked_up(allocation.shape, values);
    if (allocation.is_measured) lengths[0] = rows;
    return unfilled(lengths, looked_up(allocation.strides, values), allocation.type);
  }

  // This waits for the device.
  void make_to_measure(Results& results, const at::Tensor& scratch, const Registers& values) const {
    const int64_t bytes = scratch.view(at::kLong)[values[measure[1]] / 8].item<int64_t>() * values[measure[2]];
    const int64_t rows = bytes / (values[allocations[0].strides[0]] * int64_t(allocations[0].type.itemsize()));
    for (size_t number = 0; number < results.size(); ++number)
      if (allocations[number].is_measured) results[number] = made(allocations[number], values, rows);
  }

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
