// Small fp32 matrices that lie in the cache.

// A matrix that is read one element at a time, so that either of its strides may be the small one.
struct Elements {
  const float* data;
  Index row_stride, column_stride;

  Elements starting_at(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// A matrix whose rows are whole vectors.
struct Rows {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Elements elements() const { return {data, stride, 1}; }
  Elements transposed() const { return {data, 1, stride}; }
};

enum class Result { replaces, adds };

// `from` is [rows, columns], and both sizes are whole vectors.
OUT_OF_LINE void transpose(Rows to, Rows from, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += WIDTH)
    for (Index column = 0; column < columns; column += WIDTH) {
      Floats square[WIDTH], next[WIDTH];
      for (int i = 0; i < WIDTH; ++i) square[i] = load(from[row + i] + column);
      // Each round moves one bit of an element's index from its column to its row.
#pragma GCC unroll 4
      for (int round = 1; round < WIDTH; round *= 2) {
        for (int i = 0; i < WIDTH / 2; ++i) {
          next[i] = alternate<0>(square[2 * i], square[2 * i + 1]);
          next[i + WIDTH / 2] = alternate<1>(square[2 * i], square[2 * i + 1]);
        }
        for (int i = 0; i < WIDTH; ++i) square[i] = next[i];
      }
      for (int i = 0; i < WIDTH; ++i) store(to[column + i] + row, square[i]);
    }
}

// Hands out matrices from memory that its thread keeps between calls. A thread has one at a time.
class Workspace {
 public:
  explicit Workspace(Index floats) {
    static thread_local std::vector<float> memory;
    if (Index(memory.size()) < floats + LINE) memory.resize(floats + LINE);
    // A vector that straddled two cache lines would cost two loads.
    next_ = memory.data() + -reinterpret_cast<std::uintptr_t>(memory.data()) / sizeof(float) % LINE;
  }

  float* take(Index floats) { return std::exchange(next_, next_ + floats); }
  Rows take(Index rows, Index columns) { return {take(rows * columns), columns}; }

 private:
  static constexpr Index LINE = 16;
  float* next_;
};
