// Products and transposes of small fp32 matrices that lie in the cache.

constexpr int STRIP = WIDTH == 16 ? 4 : 2;  // six rows of this many vectors fill three quarters of the registers

// A matrix that is read one element at a time, so that either of its strides may be the small one.
struct Elements {
  const float* data;
  Index row_stride, column_stride;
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

template <int ROWS, int VECTORS>
OUT_OF_LINE void multiply_in_registers(Rows result, Result mode, Elements left, Rows right, Index depth) {
  Floats totals[ROWS][VECTORS] = {};
  const float *column = left.data, *row = right.data;
#pragma GCC unroll 2
  for (Index i = 0; i < depth; ++i, column += left.column_stride, row += right.stride) {
    Floats vectors[VECTORS];
    for (int v = 0; v < VECTORS; ++v) vectors[v] = load(row + v * WIDTH);
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; ++r) {
      const Floats element = splat(column[r * left.row_stride]);
      for (int v = 0; v < VECTORS; ++v) totals[r][v] += element * vectors[v];
    }
  }
  // Adding at the end, rather than starting from the old value, keeps a long sum's rounding small.
#pragma GCC unroll 6
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) {
      float* target = result[r] + v * WIDTH;
      store(target, mode == Result::adds ? load(target) + totals[r][v] : totals[r][v]);
    }
}

template <int VECTORS>
OUT_OF_LINE void multiply_strip(Rows result, Result mode, Elements left, Rows right, Index rows, Index depth) {
  while (rows > 0) {
    Index done = 1;
    if (rows >= 6 && rows != 8) {
      multiply_in_registers<6, VECTORS>(result, mode, left, right, depth), done = 6;
    } else if (rows >= 4) {
      multiply_in_registers<4, VECTORS>(result, mode, left, right, depth), done = 4;
    } else {
      multiply_in_registers<1, VECTORS>(result, mode, left, right, depth);
    }
    rows -= done, result.data += done * result.stride, left.data += done * left.row_stride;
  }
}

// result[rows, columns] becomes, or grows by, left[rows, depth] @ right[depth, columns]. `columns` is whole vectors.
template <int VECTORS = STRIP>
void multiply(Rows result, Result mode, Elements left, Rows right, Index rows, Index depth, Index columns) {
  for (; columns >= VECTORS * WIDTH; columns -= VECTORS * WIDTH) {
    multiply_strip<VECTORS>(result, mode, left, right, rows, depth);
    result.data += VECTORS * WIDTH, right.data += VECTORS * WIDTH;
  }
  if constexpr (VECTORS > 1)
    if (columns) multiply<VECTORS - 1>(result, mode, left, right, rows, depth, columns);
}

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

  Rows take(Index rows, Index columns) { return {std::exchange(next_, next_ + rows * columns), columns}; }

 private:
  static constexpr Index LINE = 16;
  float* next_;
};
