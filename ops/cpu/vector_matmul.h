// A large fp32 product on the vector unit. A task packs a block of the right operand into panels, keeps them in the
// second-level cache, and passes its rows of the left operand by them, a few at a time.
#include "blocks.h"
#include "vector_products.h"

constexpr Index PANEL = STRIP * WIDTH;  // columns
constexpr Index GROUP = 6;              // rows whose totals fit in the registers
constexpr Index BAND = 8 * GROUP;       // rows, which fill whole cache lines where the left operand is transposed
constexpr Index MOST_COLUMNS = 6 * PANEL, BLOCK_DEPTH = 256;

inline Index pieces_of(Index length, Index size) { return (length + size - 1) / size; }

// Where piece `index` of `pieces` starts, if they are multiples of `unit` and as equal as they can be.
inline Index piece_start(Index length, Index unit, Index index, Index pieces) {
  return std::min(length, pieces_of(length, unit) * index / pieces * unit);
}

// panels[p][i][c] = block[p * PANEL + c][i], with zeros beyond its `columns`.
OUT_OF_LINE void pack_right(float* panels, Rows room, Elements block, Index columns, Index depth) {
  const Index whole = pieces_of(columns, PANEL) * PANEL;
  const auto place = [&](Index c) { return panels + c / PANEL * BLOCK_DEPTH * PANEL + c % PANEL; };
  if (block.column_stride != 1) {
    for (Index i = 0; i < depth; ++i)
      for (Index c = 0; c < whole; c += WIDTH)
        store(place(c) + i * PANEL, c < columns ? load(block.starting_at(c, i).data, columns - c) : Floats{});
    return;
  }
  for (Index c = 0; c < whole; c += WIDTH) {
    for (Index i = 0; i < WIDTH; ++i)
      if (c + i < columns) widen(room[i], block.starting_at(c + i, 0).data, depth);
      else std::fill_n(room[i], padded(depth), 0.f);
    transpose({place(c), PANEL}, room, WIDTH, padded(depth));
  }
}

// groups[g][i][r] = band[g * GROUP + r][i], for a band whose rows lie side by side.
OUT_OF_LINE void pack_left(float* groups, Elements band, Index rows, Index depth) {
  for (Index i = 0; i < depth; ++i) {
    const float* source = band.starting_at(0, i).data;
    for (Index row = 0; row < rows; row += GROUP) {
      float* target = groups + row * BLOCK_DEPTH + i * GROUP;
      if (row + GROUP <= rows) __builtin_memcpy(target, source + row, GROUP * sizeof(float));
      else std::copy(source + row, source + rows, target);
    }
  }
}

// A group of rows times all the panels. The last panel's result goes through `edge` if it is not whole.
inline void multiply_group(Rows result, Result mode, Elements left, float* panels, Rows edge, Index rows, Index depth,
                           Index columns) {
  for (Index c = 0; c < columns; c += PANEL) {
    const Rows panel = {panels + c * BLOCK_DEPTH, PANEL}, target = {result.data + c, result.stride};
    if (c + PANEL <= columns) {
      for (Index r = 0; r < rows; ++r)
        for (Index v = 0; v < PANEL; v += WIDTH) __builtin_prefetch(target[r] + v, 1, 2);
      multiply_strip<STRIP>(target, mode, left, panel, rows, depth);
      continue;
    }
    multiply_strip<STRIP>(edge, Result::replaces, left, panel, rows, depth);
    for (Index r = 0; r < rows; ++r)
      for (Index i = 0; i < columns - c; ++i) target[r][i] = edge[r][i] + (mode == Result::adds ? target[r][i] : 0.f);
  }
}

OUT_OF_LINE void multiply_piece(const Matmul& p, Index first_row, Index last_row, Index first_column, Index columns) {
  const Elements left = {at<float>(p.left), p.left.strides[0], p.left_depth_stride};
  const Elements right = {at<float>(p.right), p.right.strides[0], p.right_depth_stride};
  Workspace memory((MOST_COLUMNS + BAND + WIDTH) * BLOCK_DEPTH + GROUP * PANEL);
  float *panels = memory.take(MOST_COLUMNS * BLOCK_DEPTH), *groups = memory.take(BAND * BLOCK_DEPTH);
  const Rows room = memory.take(WIDTH, BLOCK_DEPTH), edge = memory.take(GROUP, PANEL);
  const Index blocks = pieces_of(p.depth, BLOCK_DEPTH);
  const bool packs_left = left.column_stride != 1;
  for (Index block = 0; block < blocks; ++block) {
    const Index start = piece_start(p.depth, WIDTH, block, blocks);
    const Index depth = piece_start(p.depth, WIDTH, block + 1, blocks) - start;
    const Result mode = block > 0 || p.accumulates || p.bias.data ? Result::adds : Result::replaces;
    pack_right(panels, room, right.starting_at(first_column, start), columns, depth);
    for (Index row = first_row; row < last_row; row += GROUP) {
      const Index rows = std::min(GROUP, last_row - row), in_band = (row - first_row) % BAND;
      const Rows result = {at<float>(p.output, row) + first_column, p.output.strides[0]};
      Elements group = left.starting_at(row, start);
      if (packs_left && in_band == 0) pack_left(groups, group, std::min(BAND, last_row - row), depth);
      if (packs_left) group = {groups + in_band * BLOCK_DEPTH, 1, GROUP};
      for (Index i = 0; block == 0 && p.bias.data && i < rows; ++i)
        std::copy_n(at<float>(p.bias) + first_column, columns, result[i]);
      multiply_group(result, mode, group, panels, edge, rows, depth, columns);
    }
  }
}

void compute(const Matmul& p, int threads) {
  // Each cut makes an operand be read once more, so the longer side is cut until the threads have equal work.
  const Index groups = pieces_of(p.rows, GROUP), panels = pieces_of(p.columns, PANEL);
  Index down = 1, across = pieces_of(p.columns, MOST_COLUMNS);
  while (down * across % threads && down * across < 8 * threads && (down < groups || across < panels))
    ++(across == panels || (down < groups && p.rows / down >= 2 * p.columns / across) ? down : across);

#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < down * across; ++task) {
    const Index row = task / across, column = task % across;
    const Index first_column = piece_start(p.columns, PANEL, column, across);
    multiply_piece(p, piece_start(p.rows, GROUP, row, down), piece_start(p.rows, GROUP, row + 1, down), first_column,
                   piece_start(p.columns, PANEL, column + 1, across) - first_column);
  }
}
