// Many fp32 rows times a matrix of any type. A thread widens and transposes a panel of the matrix, which then stays in
// its cache while all the rows pass it.
#include "blocks.h"

constexpr int VECTORS = WIDTH == 16 ? 4 : 2;  // across a panel
constexpr Index PANEL = VECTORS * WIDTH;      // outputs
constexpr Index GROUP = 6;                    // rows whose totals fit in the registers
constexpr Index MOST_GROUPS = 96;             // that pass a panel before it is packed again
constexpr Index DEEPEST = 768;                // inputs in one panel

// panel[i][c] = weight[column + c][first + i], with zeros beyond the matrix.
template <class T>
void pack(Rows panel, Rows room, const WidenedProduct& p, Index column, Index first, Index depth) {
  for (Index c = 0; c < PANEL; c += WIDTH) {
    for (Index i = 0; i < WIDTH; ++i)
      if (column + c + i < p.outputs) widen(room[i], at<T>(p.weight, column + c + i) + first, depth);
      else std::fill_n(room[i], padded(depth), 0.f);
    transpose({panel.data + c, panel.stride}, room, WIDTH, padded(depth));
  }
}

// A group of rows times a panel, which is too large for the first level of the cache and so is prefetched.
OUT_OF_LINE void multiply_group(Rows result, Result mode, const float* const* inputs, const float* panel, Index depth) {
  Floats totals[GROUP][VECTORS] = {};
  const float* rows[GROUP];
  for (int r = 0; r < GROUP; ++r) rows[r] = inputs[r];
#pragma GCC unroll 2
  for (Index i = 0; i < depth; ++i, panel += PANEL) {
    for (Index c = 0; c < PANEL; c += 16) __builtin_prefetch(panel + 8 * PANEL + c);
    Floats weights[VECTORS];
    for (int v = 0; v < VECTORS; ++v) weights[v] = load(panel + v * WIDTH);
#pragma GCC unroll 6
    for (int r = 0; r < GROUP; ++r)
      for (int v = 0; v < VECTORS; ++v) totals[r][v] += splat(rows[r][i]) * weights[v];
  }
#pragma GCC unroll 24
  for (int i = 0; i < GROUP * VECTORS; ++i) {
    float* target = result.data + i * WIDTH;
    store(target, totals[i / VECTORS][i % VECTORS] + (mode == Result::adds ? load(target) : Floats{}));
  }
}

template <class T>
void write(const WidenedProduct& p, const float* totals, Index row, Index column) {
  for (Index c = column; c < std::min(column + PANEL, p.outputs); c += WIDTH) {
    const Floats bias = p.bias.data ? load(at<T>(p.bias) + c, p.outputs - c) : Floats{};
    store(at<T>(p.output, row) + c, load(totals + c - column) + bias, p.outputs - c);
  }
}

// The outputs from `column` on, for the rows from `start` to `stop`.
template <class T>
void multiply_panel(const WidenedProduct& p, Index column, Index start, Index stop) {
  Workspace workspace(DEEPEST * PANEL + WIDTH * DEEPEST + MOST_GROUPS * GROUP * PANEL);
  const Rows panel = workspace.take(DEEPEST, PANEL), room = workspace.take(WIDTH, DEEPEST);
  const Rows totals = workspace.take(MOST_GROUPS * GROUP, PANEL);
  for (Index first = 0; first < p.inputs; first += DEEPEST) {
    const Index depth = std::min(DEEPEST, p.inputs - first);
    const bool is_last = first + depth == p.inputs;
    pack<T>(panel, room, p, column, first, depth);
    // The next panel comes from memory meanwhile, one of its rows with each group.
    Index next = is_last ? column + PANEL : column;
    const Index next_first = is_last ? 0 : first + depth, next_stop = std::min(next + PANEL, p.outputs);
    for (Index row = start; row < stop; row += GROUP, ++next) {
      for (Index i = next_first; next < next_stop && i < std::min(next_first + DEEPEST, p.inputs); i += 64 / sizeof(T))
        __builtin_prefetch(at<T>(p.weight, next) + i, 0, 2);
      const Index rows = std::min(GROUP, stop - row);
      const Rows result = {totals[p.inputs <= DEEPEST ? 0 : row - start], PANEL};
      const float* inputs[GROUP];
      for (Index r = 0; r < GROUP; ++r) {
        const Index source = std::min(row + r, stop - 1);  // a short group repeats its last row
        inputs[r] = at<float>(p.input, source) + first;
        for (Index c = 0; is_last && c < PANEL; c += 64 / sizeof(T))
          __builtin_prefetch(at<T>(p.output, source) + column + c, 1, 2);
      }
      multiply_group(result, first ? Result::adds : Result::replaces, inputs, panel.data, depth);
      for (Index r = 0; is_last && r < rows; ++r) write<T>(p, result[r], row + r, column);
    }
  }
}

template <class T>
void compute(const WidenedProduct& p, int threads) {
  // Each thread takes an equal stretch of the (panel, group) pairs, so that any number of panels divides evenly.
  const Index groups = (p.rows + GROUP - 1) / GROUP, pairs = groups * ((p.outputs + PANEL - 1) / PANEL);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index thread = 0; thread < threads; ++thread)
    for (Index pair = pairs * thread / threads, end = pairs * (thread + 1) / threads; pair < end;) {
      const Index group = pair % groups, count = std::min({MOST_GROUPS, groups - group, end - pair});
      multiply_panel<T>(p, pair / groups * PANEL, group * GROUP, std::min((group + count) * GROUP, p.rows));
      pair += count;
    }
}
