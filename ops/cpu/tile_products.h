// vector_products.h's interface on Intel's matrix unit (AMX), which multiplies tiles of bf16 and sums in fp32.
//
// An fp32 number is exactly the sum of three bf16 parts, each at most 2^-8 of the one before. Of the nine products of
// two numbers' parts, three lie below fp32's rounding. The unit makes the other six in less time than the vector unit
// needs for one fp32 product, and the result is as accurate. An infinite operand gives NaN.

constexpr Index SIDE = 32;            // of a square of the result, which is four tiles; also the depth of one step
constexpr Index TILE = 16 * 16;       // words of 32 bits. A word holds a part of element i and of element i + 16.
constexpr Index STEP = 2 * 3 * TILE;  // an operand's words for one square and one step: two halves of three parts
constexpr Index CACHED_OPERANDS = 160 << 10;  // elements whose parts fit in these processors' second-level cache

// While it lives, this thread's eight tile registers have 16 rows of 64 bytes.
struct ProductUnit {
  ProductUnit() {
    struct alignas(64) {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    asm volatile("" : : "r"(&shapes) : "memory");  // GCC's intrinsics do not say which memory they read and write
    _tile_loadconfig(&shapes);
  }
  ~ProductUnit() { _tile_release(); }
};

// An operand's parts, as [rows or columns / SIDE, steps, STEP].
struct Parts {
  const float* data;
  Index steps;
};
using Left = Parts;
using Right = Parts;

inline Index sides(Index count) { return (count + SIDE - 1) / SIDE; }

inline Index operand_room(Index rows, Index columns) { return sides(rows) * sides(columns) * STEP; }

// Writes one row of each of three tiles.
inline __attribute__((always_inline)) void split_into_parts(float* to, Floats low, Floats high) {
  for (int part = 0; part < 3; ++part) {
    Bits low_part = (Bits)low, high_part = (Bits)high;
    if (part < 2) {
      low_part = (low_part + 0x8000) & 0xffff0000, high_part = (high_part + 0x8000) & 0xffff0000;
      low -= (Floats)low_part, high -= (Floats)high_part;
    }
    store(to + part * TILE, (Floats)(low_part >> 16 | (high_part & 0xffff0000)));
  }
}

// `from` is [up to 16, up to SIDE deep], with a stride of 1 on one side. A left tile has a row for each of the 16, and
// a right tile has a column.
OUT_OF_LINE void split_half(float* to, Elements from, Index count, Index depth, bool is_left) {
  alignas(64) float filled[16 * SIDE], turned[16 * SIDE];
  const bool runs_in_depth = from.column_stride == 1;
  const Index lines = runs_in_depth ? 16 : SIDE, length = runs_in_depth ? SIDE : 16;
  Rows source = {const_cast<float*>(from.data), runs_in_depth ? from.row_stride : from.column_stride};
  if (count < 16 || depth < SIDE) {
    std::fill_n(filled, 16 * SIDE, 0.f);
    for (Index line = 0; count > 0 && line < (runs_in_depth ? count : depth); ++line)
      std::copy_n(source[line], runs_in_depth ? depth : count, filled + line * length);
    source = {filled, length};
  }
  if (runs_in_depth != is_left) {
    transpose({turned, lines}, source, lines, length);
    source = {turned, lines};
  }
  const Index apart = is_left ? 16 : 16 * source.stride;
#pragma GCC unroll 2
  for (Index row = 0; row < 16; ++row) split_into_parts(to + 16 * row, load(source[row]), load(source[row] + apart));
}

// `from` is [count, depth]. It is read in the order in which it lies.
OUT_OF_LINE Parts split(float* room, Elements from, Index count, Index depth, bool is_left) {
  const Index halves = 2 * sides(count), steps = sides(depth);
  const bool runs_in_depth = from.column_stride == 1;
  for (Index outer = 0; outer < (runs_in_depth ? halves : steps); ++outer)
    for (Index inner = 0; inner < (runs_in_depth ? steps : halves); ++inner) {
      const Index half = runs_in_depth ? outer : inner, step = runs_in_depth ? inner : outer;
      split_half(room + (half / 2 * steps + step) * STEP + half % 2 * STEP / 2,
                 from.starting_at(16 * half, SIDE * step), std::min<Index>(16, count - 16 * half),
                 std::min(SIDE, depth - SIDE * step), is_left);
    }
  return {room, steps};
}

inline Left as_left(float* room, Elements matrix, Index rows, Index depth) {
  return split(room, matrix, rows, depth, true);
}

inline Right as_right(float* room, Rows matrix, Index depth, Index columns) {
  return split(room, matrix.transposed(), columns, depth, false);
}

// Registers 0 to 3 hold the square, 4 and 5 a part of its rows, and 6 and 7 a part of its columns.
#define WITH_LEFT(part)                         \
  _tile_loadd(4, left + part * TILE, 64);       \
  _tile_dpbf16ps(0, 4, 6);                      \
  _tile_dpbf16ps(1, 4, 7);                      \
  _tile_loadd(5, left + (3 + part) * TILE, 64); \
  _tile_dpbf16ps(2, 5, 6);                      \
  _tile_dpbf16ps(3, 5, 7)
#define WITH_RIGHT(part)                         \
  _tile_loadd(6, right + part * TILE, 64);       \
  _tile_dpbf16ps(0, 4, 6);                       \
  _tile_dpbf16ps(2, 5, 6);                       \
  _tile_loadd(7, right + (3 + part) * TILE, 64); \
  _tile_dpbf16ps(1, 4, 7);                       \
  _tile_dpbf16ps(3, 5, 7)

// One square of the result, or its first `rows` and `columns`.
OUT_OF_LINE void multiply_square(Rows result, Result mode, const float* left, const float* right, Index steps,
                                 Index rows, Index columns) {
  alignas(64) float square[SIDE * SIDE];
  asm volatile("" : : "r"(square) : "memory");
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  const Index rows_per_step =
      steps > 4 ? (rows + steps - 1) / steps : 0;  // a deep product's result is not in the cache
  for (Index step = 0; step < steps; ++step, left += STEP, right += STEP) {
    for (Index row = step * rows_per_step; row < std::min(rows, (step + 1) * rows_per_step); ++row)
      __builtin_prefetch(result[row], 1, 2), __builtin_prefetch(result[row] + 16, 1, 2);
    _tile_loadd(6, right, 64);
    _tile_loadd(7, right + 3 * TILE, 64);
    // Each pair of parts shares one side with the pair before: (2, 0), (1, 0), (1, 1), (0, 1), (0, 0), (0, 2).
    WITH_LEFT(2);
    WITH_LEFT(1);
    WITH_RIGHT(1);
    WITH_LEFT(0);
    WITH_RIGHT(0);
    WITH_RIGHT(2);
  }
  const bool is_direct = mode == Result::replaces && rows == SIDE && columns == SIDE;
  const Rows target = is_direct ? result : Rows{square, SIDE};
  const Index bytes = target.stride * sizeof(float);
  _tile_stored(0, target[0], bytes);
  _tile_stored(1, target[0] + 16, bytes);
  _tile_stored(2, target[16], bytes);
  _tile_stored(3, target[16] + 16, bytes);
  asm volatile("" : : "r"(square) : "memory");
  if (is_direct) return;
  if (columns == SIDE && mode == Result::adds) {
    for (Index row = 0; row < rows; ++row)
      for (Index i = 0; i < SIDE; i += WIDTH) store(result[row] + i, load(result[row] + i) + load(target[row] + i));
    return;
  }
  for (Index row = 0; row < rows; ++row)
    for (Index i = 0; i < columns; i += WIDTH) {
      const Floats before = mode == Result::adds ? load(result[row] + i, columns - i) : Floats{};
      store(result[row] + i, before + load(target[row] + i), columns - i);
    }
}

#undef WITH_LEFT
#undef WITH_RIGHT

// An operand may be deeper than `depth`, if the other has been made for exactly that depth.
inline void multiply(Rows result, Result mode, Left left, Right right, Index rows, Index depth, Index columns) {
  for (Index row = 0; row < rows; row += SIDE)
    for (Index column = 0; column < columns; column += SIDE)
      multiply_square({result[row] + column, result.stride}, mode, left.data + row / SIDE * left.steps * STEP,
                      right.data + column / SIDE * right.steps * STEP, sides(depth), std::min(SIDE, rows - row),
                      std::min(SIDE, columns - column));
}
