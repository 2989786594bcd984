// What Python has answered, and how an answer gets here. See Note [The fast path] in runtime/fast_path.py.

#pragma once

#include <c10/core/GradMode.h>
#include <pthread.h>

#include <mutex>
#include <optional>
#include <unordered_map>

#include "job.h"

namespace {

constexpr uint64_t VERDICTS = 1 << 12;
std::atomic<uint64_t> calls_made[VERDICTS], bytes_moved[VERDICTS], launches_made;

// An Executable, or without a job a Fallback.
struct Answer {
  size_t weight;     // about its bytes
  uint64_t verdict;  // Python's number for it, by which records count
  bool each_piece;   // see `spell_out`
  Formula formula;
  std::optional<Job> job;

  Answer(Reader words, size_t length, Tensors results)
      : weight(8 * length), verdict(words.next()), each_piece(words.next()), formula(words) {
    if (!results.empty()) job.emplace(words, results);
  }
};

// An answer, for the calls of one form.
struct Entry {
  std::shared_ptr<const Answer> answer;
  std::vector<int64_t> unknown;  // the integers after the formula's sizes, such as defaults that Python never saw
  std::vector<int64_t> particulars;

  bool suits(const Description& call, Registers& values) const {
    if (!std::equal(unknown.begin(), unknown.end(), call.sizes.begin() + answer->formula.sizes)) return false;
    if (answer->job && !std::equal(particulars.begin(), particulars.end(), call.particulars.begin())) return false;
    return answer->formula.run(call.sizes.data(), values);
  }
};

// The entries of each form. A form's list never changes, but is replaced, so that it is searched without the lock.
class Answers {
  static constexpr size_t MAX_ENTRIES = 256, MAX_WEIGHT = 16 << 20;  // of one form; of all

  struct Form {
    std::vector<int64_t> words;
    std::vector<Entry> entries;
    // Where a search begins: a step makes its calls in the order in which they were first met.
    mutable std::atomic<size_t> last = 0;
  };

  std::unordered_map<uint64_t, std::shared_ptr<const Form>> forms;
  size_t weight = 0;

  static uint64_t hash(const Numbers& words) {
    uint64_t hash = 0;
    for (const uint64_t word : words) {
      const auto product = __uint128_t(hash ^ word ^ 0xA0761D6478BD642F) * 0x9E3779B97F4A7C15;
      hash = uint64_t(product) ^ uint64_t(product >> 64);
    }
    return hash;
  }

  std::shared_ptr<const Form> of(const Numbers& words) {
    const std::lock_guard guard(lock);
    const auto found = forms.find(hash(words));
    if (found == forms.end()) return nullptr;
    const auto& own = found->second->words;
    return std::equal(own.begin(), own.end(), words.begin(), words.end()) ? found->second : nullptr;
  }

 public:
  std::mutex lock;

  // The call is left spelt out as the answer takes it.
  std::shared_ptr<const Answer> find(Description& call, Registers& values) {
    for (const bool each_piece : {false, true}) {
      if (each_piece && !call.is_concat()) break;
      call.spell_out(each_piece);
      const auto form = of(call.form);
      if (!form) continue;
      auto& last = form->last;
      for (size_t count = form->entries.size(), left = count, place = last; left--; place = (place + 1) % count)
        if (form->entries[place].suits(call, values))
          return last.store(place, std::memory_order_relaxed), form->entries[place].answer;
    }
    return nullptr;
  }

  // Only if Python has seen the same sizes in the call.
  void keep(Description& call, const std::shared_ptr<const Answer>& answer, const std::vector<int64_t>& seen) {
    call.spell_out(answer->each_piece);
    if (seen.size() > call.sizes.size() || !std::equal(seen.begin(), seen.end(), call.sizes.begin())) return;
    const auto form = std::make_shared<Form>();
    form->words.assign(call.form.begin(), call.form.end());
    // Past either limit all are dropped, and those still in use come back at once.
    if (const auto old = of(call.form); old && old->entries.size() < MAX_ENTRIES) form->entries = old->entries;
    const std::vector<int64_t> unknown(call.sizes.begin() + seen.size(), call.sizes.end());
    form->entries.push_back({answer, unknown, {call.particulars.begin(), call.particulars.end()}});
    const std::lock_guard guard(lock);
    if ((weight += answer->weight + 8 * call.form.size() + 512) > MAX_WEIGHT) forms.clear(), weight = 0;
    forms[hash(call.form)] = form;
  }

  void clear() {
    const std::lock_guard guard(lock);
    forms.clear(), weight = 0;
  }
};

Answers& answers = *new Answers;  // never destroyed, since operators are called to the very end

// A child must not be born with the lock in the hands of a thread that it lacks.
void unlock_answers() { answers.lock.unlock(); }
const int forks = pthread_atfork([] { answers.lock.lock(); }, unlock_answers, unlock_answers);

// Odd while Python's settings change. An answer is kept only if they stood still all through its call.
std::atomic<uint64_t> switches;

// Hears the answer to one call that has gone to Python. Calls nest, and only the innermost listens.
class Listener {
  static inline thread_local Listener* innermost = nullptr;

  Listener* const outer = std::exchange(innermost, this);
  const uint64_t switched = switches;
  Description* call;  // null if there is nothing to learn
  std::shared_ptr<const Answer> answer;
  std::vector<int64_t> seen;
  const c10::TensorImpl* served = nullptr;
  int inner_calls = 0;

 public:
  explicit Listener(Description* call) : call(call) {}
  ~Listener() { innermost = outer; }

  static bool is_listening() { return innermost && innermost->call; }

  static void stop() {
    if (innermost) innermost->call = nullptr;
  }

  // From Python, of the call itself: the sizes that it saw, and then the answer.
  static void tell(const int64_t* words, size_t length, Tensors results) {
    if (!is_listening() || uint64_t(words[1 + words[0]]) >= VERDICTS) return;  // which could not be counted
    Reader reader{words};
    innermost->seen = reader.list();
    innermost->answer = std::make_shared<const Answer>(reader, length, results);
    innermost->served = results.empty() ? nullptr : results[0]->unsafeGetTensorImpl();
    innermost->inner_calls = 0;
  }

  // Python has made a call of its own. If that is the only one, and on the same tensors, the outer call is no more.
  static void overhear(const Description& inner, std::shared_ptr<const Answer> answer, const at::Tensor* result) {
    if (!is_listening()) return;
    const auto is_same = [](const at::Tensor* one, const at::Tensor* other) { return one->is_same(*other); };
    const auto& own = innermost->call->tensors;
    const bool is_all = !innermost->inner_calls++ && answer && answer->job &&
                        std::equal(own.begin(), own.end(), inner.tensors.begin(), inner.tensors.end(), is_same);
    innermost->answer = is_all ? std::move(answer) : nullptr;
    if (!is_all) return;
    innermost->seen.assign(inner.sizes.begin(), inner.sizes.begin() + innermost->answer->formula.sizes);
    innermost->served = result->unsafeGetTensorImpl();
  }

  // Once Python has returned its first `result`. Gives what was heard, if it holds. `overheard` is whether that will do.
  std::shared_ptr<const Answer> learn(const at::Tensor* result, bool overheard) {
    if (!answer || switched % 2 || switched != switches || (inner_calls && !overheard)) return nullptr;
    if (answer->job && !(result && result->unsafeGetTensorImpl() == served)) return nullptr;
    answers.keep(*call, answer, seen);
    return answer;
  }
};

void count(const Answer& answer, uint64_t moved) {
  calls_made[answer.verdict].fetch_add(1, std::memory_order_relaxed);
  if (moved) bytes_moved[answer.verdict].fetch_add(moved, std::memory_order_relaxed);
}

// What is known to do with a call, and the results if that is to serve it and could be done.
struct Attempt {
  std::shared_ptr<const Answer> answer;
  Results results;

  explicit Attempt(Description& call) {
    Registers values;
    if (!(answer = answers.find(call, values))) return;
    if (answer->job) results = answer->job->run(call, values, launches_made);
    if (!answer->job || is_served()) count(*answer, answer->job ? answer->job->bytes(values) : 0);
  }

  bool is_served() const { return !results.empty(); }
  bool is_fallback() const { return answer && !answer->job; }
};

// Whether autograd, in either direction, has to see a call on these.
bool is_tracked(Tensors tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const at::Tensor* tensor) {
    return (c10::GradMode::is_enabled() && tensor->requires_grad()) || tensor->_fw_grad(0).defined();
  });
}

}  // namespace
