// Products of small fp32 matrices on the vector unit. tile_products.h has the same interface.

constexpr int STRIP = WIDTH == 16 ? 4 : 2;   // six rows of this many vectors fill three quarters of the registers
constexpr Index CACHED_OPERANDS = 96 << 10;  // elements that the second-level cache holds beside other data

struct ProductUnit {};  // the vector unit needs no preparation

// Operands are multiplied as they lie, so making one needs no room and copies nothing.
using Left = Elements;
using Right = Rows;

inline Index operand_room(Index, Index) { return 0; }

inline Left as_left(float*, Elements matrix, Index, Index) { return matrix; }

inline Right as_right(float*, Rows matrix, Index, Index) { return matrix; }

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
