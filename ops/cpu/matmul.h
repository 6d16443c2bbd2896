// A large fp32 product on the matrix unit. A task splits a block of the right operand into parts, keeps them in the
// second-level cache, and passes its rows of the left operand by them.
#include "blocks.h"
#include "tile_products.h"

constexpr Index MOST_COLUMNS = 512, MOST_ROWS = 2048;  // of a task
constexpr Index BLOCK_DEPTH = 256;

// Where piece `index` of `pieces` starts, if they are whole squares and as equal as they can be.
inline Index piece_start(Index length, Index index, Index pieces) {
  return std::min(length, sides(length) * index / pieces * SIDE);
}

inline Elements elements_of(const Array& matrix, Index column_stride) {
  return {at<float>(matrix), matrix.strides[0], column_stride};
}

// One of `shares` of the lines of a block of the left operand.
inline void prefetch_left(Elements block, Index depth, Index share, Index shares) {
  const bool runs_in_depth = block.column_stride == 1;
  const Index lines = 2 * depth;
  for (Index line = lines * share / shares; line < lines * (share + 1) / shares; ++line) {
    const Elements part =
        runs_in_depth ? block.starting_at(line % SIDE, line / SIDE * 16) : block.starting_at(line % 2 * 16, line / 2);
    __builtin_prefetch(part.data, 0, 2);
  }
}

OUT_OF_LINE void multiply_piece(const Matmul& p, Index first_row, Index last_row, Index first_column, Index columns) {
  const Elements left = elements_of(p.left, p.left_depth_stride), right = elements_of(p.right, p.right_depth_stride);
  Workspace memory(operand_room(SIDE, BLOCK_DEPTH) + operand_room(MOST_COLUMNS, BLOCK_DEPTH));
  float *left_room = memory.take(operand_room(SIDE, BLOCK_DEPTH)),
        *right_room = memory.take(operand_room(columns, BLOCK_DEPTH));
  const Index blocks = (p.depth + BLOCK_DEPTH - 1) / BLOCK_DEPTH;
  for (Index block = 0; block < blocks; ++block) {
    const Index start = piece_start(p.depth, block, blocks), depth = piece_start(p.depth, block + 1, blocks) - start;
    const Result mode = block > 0 || p.accumulates || p.bias.data ? Result::adds : Result::replaces;
    const Parts right_parts = split(right_room, right.starting_at(first_column, start), columns, depth, false);
    for (Index row = first_row; row < last_row; row += SIDE) {
      const Index rows = std::min(SIDE, last_row - row);
      const Rows result = {at<float>(p.output, row) + first_column, p.output.strides[0]};
      const Parts left_parts = split(left_room, left.starting_at(row, start), rows, depth, true);
      for (Index i = 0; block == 0 && p.bias.data && i < rows; ++i)
        std::copy_n(at<float>(p.bias) + first_column, columns, result[i]);
      for (Index square = 0; square < sides(columns); ++square) {
        prefetch_left(left.starting_at(row + SIDE, start), depth, square, sides(columns));
        multiply_square({result[0] + square * SIDE, result.stride}, mode, left_parts.data,
                        right_parts.data + square * right_parts.steps * STEP, right_parts.steps, rows,
                        std::min(SIDE, columns - square * SIDE));
      }
    }
  }
}

void compute(const Matmul& p, int threads) {
  // Each cut makes both operands be split once more, so the longer side is cut until the threads have equal work.
  Index down = (p.rows + MOST_ROWS - 1) / MOST_ROWS, across = (p.columns + MOST_COLUMNS - 1) / MOST_COLUMNS;
  while (down * across % threads && down * across < 8 * threads && (down < sides(p.rows) || across < sides(p.columns)))
    ++(across == sides(p.columns) || (down < sides(p.rows) && p.rows / down >= p.columns / across) ? down : across);

#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < down * across; ++task) {
    const ProductUnit unit;
    const Index row = task / across, column = task % across, first_column = piece_start(p.columns, column, across);
    multiply_piece(p, piece_start(p.rows, row, down), piece_start(p.rows, row + 1, down), first_column,
                   piece_start(p.columns, column + 1, across) - first_column);
  }
}
