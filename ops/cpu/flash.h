// Flash attention: the scores exist for one panel of queries and one block of keys at a time. Sums are in fp32.
//
// Scores are held as [keys, queries], with a query in each lane. A softmax then needs no sum across lanes, and keys and
// values are multiplied as they lie, so only the queries have to be transposed.
#include "blocks.h"
#include PRODUCTS
// The order matters.
#include "flash_plan.h"

// One head's tokens in a [tokens, batch, heads, size] tensor.
template <class T>
struct Tokens {
  T* first;
  Index stride, count, size;

  Tokens(const Array& array, Span tokens, Index row, Index head, Index head_size)
      : first(at<T>(array, tokens.start, row, head)), stride(array.strides[0]), count(tokens.size()), size(head_size) {}

  T* operator[](Index token) const { return first + token * stride; }

  OUT_OF_LINE void read(Rows to, float factor = 1) const {
    for (Index token = 0; token < count; ++token)
      for (Index i = 0; i < size; i += WIDTH) store(to[token] + i, load((*this)[token] + i, size - i) * factor);
  }

  // Fills `rows`, up to a whole vector of tokens, and its transpose.
  void read_both_ways(Rows rows, Rows columns, float factor = 1) const {
    read(rows, factor);
    std::fill(rows[count], rows[padded(count)], 0.f);
    transpose(columns, rows, padded(count), padded(size));
  }

  OUT_OF_LINE void write(Rows from, float factor = 1) const {
    for (Index token = 0; token < count; ++token)
      for (Index i = 0; i < size; i += WIDTH) store((*this)[token] + i, load(from[token] + i) * factor, size - i);
  }

  OUT_OF_LINE void add(Rows from) const {
    for (Index token = 0; token < count; ++token)
      for (Index i = 0; i < size; i += WIDTH)
        store((*this)[token] + i, load((*this)[token] + i, size - i) + load(from[token] + i), size - i);
  }

  // Tokens lie too far apart for the processor to fetch them ahead by itself.
  OUT_OF_LINE void prefetch(Index part, Index parts) const {
    for (Index token = count * part / parts; token < count * (part + 1) / parts; ++token)
      for (Index i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch((*this)[token] + i, 0, 2);
  }
};

// The scores of `keys`, whose rows are in `key_rows`, with -inf where causality or the window hides a key.
OUT_OF_LINE void compute_scores(Rows scores, const Flash& p, Span queries, Right query_columns, Span keys,
                                Left key_rows) {
  multiply(scores, Result::replaces, key_rows, query_columns, keys.size(), p.size, padded(queries.size()));
  const Index first = queries.start + p.query_offset, last = first + queries.size() - 1;
  const bool hides_none = !(p.causal && keys.stop - 1 > first) && keys.start > last - p.window;
  if (hides_none) return;
  const Ints lanes = lane_numbers();
  for (Index key = keys.start; key < keys.stop; ++key) {
    const int from = p.causal ? std::clamp<Index>(key - first, 0, BLOCK) : 0;
    const int to = std::clamp<Index>(key + p.window - first, 0, BLOCK);
    float* row = scores[key - keys.start];
    for (int i = 0; i < queries.size(); i += WIDTH) {
      const Floats after_start = lanes + i >= from ? load(row + i) : splat(-INFINITY);
      store(row + i, lanes + i < to ? after_start : splat(-INFINITY));
    }
  }
}

#include "flash_backward.h"
#include "flash_forward.h"
