// Guards and arithmetic on int64 sizes. The twin of symbolic/formula.py.

#pragma once

#include <c10/util/SmallVector.h>

#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

namespace {

// What Python has written for us, in 64-bit words. See runtime/encoding.py.
struct Reader {
  const int64_t* place;

  int64_t next() { return *place++; }

  // A count, and then so many items, each made by `Item(Reader&)` or else a word.
  template <typename Item = int64_t>
  std::vector<Item> list() {
    std::vector<Item> items;
    const int64_t count = next();
    items.reserve(count);
    for (int64_t number = 0; number < count; ++number) {
      if constexpr (std::is_integral_v<Item>) items.push_back(next());
      else items.emplace_back(*this);
    }
    return items;
  }
};

enum class Operation : uint32_t {  // in the order of `OPERATIONS`
  add,
  sub,
  mul,
  div,
  ceil_div,
  mod,
  shl,
  shr,
  bit_and,
  bit_or,
  eq,
  min,
  max,
  gcd,
  bit_length,
  magic
};

uint64_t magnitude(int64_t value) { return value < 0 ? 0 - uint64_t(value) : value; }

// False where Python's result would not fit 64 bits, or where it would raise.
bool apply(Operation operation, int64_t left, int64_t right, int64_t& result) {
  switch (operation) {
    using enum Operation;
    case add: return !__builtin_add_overflow(left, right, &result);
    case sub: return !__builtin_sub_overflow(left, right, &result);
    case mul: return !__builtin_mul_overflow(left, right, &result);
    case div:
    case ceil_div:
    case mod: {
      if (!right || (left == INT64_MIN && right == -1)) return false;
      const bool is_short = !(uint64_t(left | right) >> 32);  // several times as quick on many processors
      const int64_t towards_zero = is_short ? uint32_t(left) / uint32_t(right) : left / right;
      const int64_t down = towards_zero - (towards_zero * right != left && (left ^ right) < 0);
      const int64_t rest = int64_t(uint64_t(left) - uint64_t(down) * uint64_t(right));
      result = operation == mod ? rest : down + (operation == ceil_div && rest);
      return true;
    }
    case shl: return right >= 0 && right < 63 && !__builtin_mul_overflow(left, int64_t(1) << right, &result);
    case shr: return right >= 0 && (result = left >> std::min<int64_t>(right, 63), true);
    case bit_and: return result = left & right, true;
    case bit_or: return result = left | right, true;
    case eq: return result = left == right, true;
    case min: return result = std::min(left, right), true;
    case max: return result = std::max(left, right), true;
    case gcd: return (result = int64_t(std::gcd(magnitude(left), magnitude(right)))) >= 0;
    case bit_length: return result = std::bit_width(magnitude(left)), true;
    case magic: {
      if (left <= 0 || right < 0 || right > 63 || (uint64_t(1) << right) < uint64_t(left)) return false;
      const uint64_t excess = (uint64_t(1) << right) - left;
      result = int32_t((excess >> 32 ? uint64_t((__uint128_t(excess) << 32) / left) : (excess << 32) / left) + 1);
      return true;
    }
  }
  return false;
}

struct Range {
  int64_t low, high;

  explicit Range(Reader& words) : low(words.next()), high(words.next()) {}

  bool holds(int64_t value) const { return low <= value && value <= high; }
};

struct Guard {
  int64_t size;
  Range range;

  explicit Guard(Reader& words) : size(words.next()), range(words) {}
};

struct Instruction {
  uint32_t target;
  Operation operation;
  uint32_t left, right;
  Range range;

  explicit Instruction(Reader& words)
      : target(words.next()),
        operation(Operation(words.next())),
        left(words.next()),
        right(words.next()),
        range(words) {}
};

using Registers = c10::SmallVector<int64_t, 1024>;

struct Formula {
  size_t sizes;
  std::vector<int64_t> registers;
  std::vector<Guard> guards;
  std::vector<Instruction> instructions;

  explicit Formula(Reader& words)
      : sizes(words.next()),
        registers(words.list()),
        guards(words.list<Guard>()),
        instructions(words.list<Instruction>()) {}

  // False if the sizes fail a guard.
  bool run(const int64_t* given, Registers& values) const {
    for (const auto& guard : guards)
      if (!guard.range.holds(given[guard.size])) return false;
    values.resize_for_overwrite(sizes + registers.size());
    int64_t* const value = values.data();
    std::copy(registers.begin(), registers.end(), std::copy_n(given, sizes, value));
    for (const auto& [target, operation, left, right, range] : instructions)
      if (!apply(operation, value[left], value[right], value[target]) || !range.holds(value[target])) return false;
    return true;
  }
};

}  // namespace
