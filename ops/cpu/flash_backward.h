// The backward pass of flash.h. A thread takes one K/V head of one row, or a share of its bands, and alone adds to that
// share's gradients of the keys and values. No sum depends on which thread is first.

struct PanelGradients {
  Rows query_rows, grad_rows;                            // [PANEL, size]: the scaled queries, and the output's gradient
  Rows query_columns, grad_columns, grad_query_columns;  // [size, PANEL]
  float* lse;
  float* mean_grad;  // of the weights' gradients under the softmax, which is output . grad
};

template <class T>
PanelGradients read_panel(const FlashBackward& p, Span queries, Index row, Index head, Workspace& memory) {
  const Index width = padded(p.size);
  const PanelGradients panel = {memory.take(PANEL, width), memory.take(PANEL, width), memory.take(width, PANEL),
                                memory.take(width, PANEL), memory.take(width, PANEL), memory.take(1, PANEL)[0],
                                memory.take(1, PANEL)[0]};
  Tokens<T>(p.query, queries, row, head, p.size).read_both_ways(panel.query_rows, panel.query_columns, p.scale);
  Tokens<T>(p.grad, queries, row, head, p.size).read_both_ways(panel.grad_rows, panel.grad_columns);
  std::fill_n(panel.grad_query_columns.data, width * PANEL, 0.f);
  std::fill_n(panel.lse, PANEL, 0.f);
  std::fill_n(panel.mean_grad, PANEL, 0.f);
  const Tokens<T> outputs(p.output, queries, row, head, p.size);
  for (Index query = 0; query < queries.size(); ++query) {
    Floats products = {};
    for (Index i = 0; i < p.size; i += WIDTH) products += load(outputs[query] + i, p.size - i) * load(panel.grad_rows[query] + i);
    panel.mean_grad[query] = sum(products);
    panel.lse[query] = at<float>(p.lse, queries.start + query, row)[head];
  }
  return panel;
}

// One block of keys, from the first that a panel sees.
struct BlockGradients {
  Rows keys, values, grad_keys, grad_values;  // [KEY_BLOCK, size]

  BlockGradients from(Index key) const {
    const Index width = keys.stride;
    return {{keys[key], width}, {values[key], width}, {grad_keys[key], width}, {grad_values[key], width}};
  }
};

OUT_OF_LINE void add_gradients(const Flash& p, Span queries, const PanelGradients& panel, Span keys,
                               const BlockGradients& block, Rows weights, Rows grad_scores) {
  const Index count = keys.size(), columns = padded(queries.size()), width = padded(p.size);
  compute_scores(weights, p, queries, panel.query_columns, keys, block.keys);
  for (Index i = 0; i < columns; i += WIDTH) {
    const Floats lse = load(panel.lse + i);
#pragma GCC unroll 4
    for (Index key = 0; key < count; ++key) store(weights[key] + i, softmax_weight(load(weights[key] + i) - lse));
  }
  multiply(block.grad_values, Result::adds, weights.elements(), panel.grad_rows, count, queries.size(), width);
  multiply(grad_scores, Result::replaces, block.values.elements(), panel.grad_columns, count, p.size, columns);
  for (Index key = 0; key < count; ++key)
    for (Index i = 0; i < columns; i += WIDTH)
      store(grad_scores[key] + i, load(weights[key] + i) * (load(grad_scores[key] + i) - load(panel.mean_grad + i)));
  multiply(panel.grad_query_columns, Result::adds, block.keys.transposed(), grad_scores, p.size, count, columns);
  multiply(block.grad_keys, Result::adds, grad_scores.elements(), panel.query_rows, count, queries.size(), width);
}

// Where a split keeps the gradients of some keys.
inline Span in_split(const FlashBackward& p, Span keys, Index split) {
  return {split * p.keys + keys.start, split * p.keys + keys.stop};
}

template <class T>
void backward_band(const FlashBackward& p, const Band& band, const std::vector<Span>& blocks, Index key_head, Index split) {
  const Index width = padded(p.size), count = band.panels.size(), first_head = key_head * (p.heads / p.key_value_heads);
  Workspace memory(MOST_PANELS * (5 * width + 2) * PANEL + 4 * KEY_BLOCK * width + 2 * KEY_BLOCK * PANEL);
  const BlockGradients block = {memory.take(KEY_BLOCK, width), memory.take(KEY_BLOCK, width),
                                memory.take(KEY_BLOCK, width), memory.take(KEY_BLOCK, width)};
  const Rows weights = memory.take(KEY_BLOCK, PANEL), grad_scores = memory.take(KEY_BLOCK, PANEL);
  PanelGradients panels[MOST_PANELS];
  for (Index n = 0; n < count; ++n)
    panels[n] = read_panel<T>(p, band.panels[n].queries, band.row, first_head + band.panels[n].member, memory);

  for (std::size_t index = 0; index < blocks.size(); ++index) {
    const Span keys = blocks[index], next = blocks[std::min(index + 1, blocks.size() - 1)];
    const Tokens<float> grad_keys(p.grad_key, in_split(p, keys, split), band.row, key_head, p.size);
    const Tokens<float> grad_values(p.grad_value, in_split(p, keys, split), band.row, key_head, p.size);
    Tokens<T>(p.key, keys, band.row, key_head, p.size).read(block.keys);
    Tokens<T>(p.value, keys, band.row, key_head, p.size).read(block.values);
    std::fill_n(block.grad_keys.data, keys.size() * width, 0.f);
    std::fill_n(block.grad_values.data, keys.size() * width, 0.f);
    for (Index n = 0; n < count; ++n) {
      const Span queries = band.panels[n].queries, seen = visible_keys(p, queries, keys);
      if (seen.size() <= 0) continue;
      Tokens<T>(p.key, next, band.row, key_head, p.size).prefetch(n, count);
      Tokens<T>(p.value, next, band.row, key_head, p.size).prefetch(n, count);
      grad_keys.prefetch(n, count), grad_values.prefetch(n, count);
      add_gradients(p, queries, panels[n], seen, block.from(seen.start - keys.start), weights, grad_scores);
    }
    grad_keys.add(block.grad_keys), grad_values.add(block.grad_values);
  }

  for (Index n = 0; n < count; ++n) {
    const Panel& panel = band.panels[n];
    const Rows rows = panels[n].query_rows;
    transpose(rows, panels[n].grad_query_columns, width, padded(panel.queries.size()));
    Tokens<T>(p.grad_query, panel.queries, band.row, first_head + panel.member, p.size).write(rows, p.scale);
  }
}

// The bands of each row's splits. Each band goes to the split that has the least work so far.
OUT_OF_LINE std::vector<std::vector<const Band*>> share_bands(const FlashBackward& p, const Plan& plan) {
  std::vector<std::vector<const Band*>> shares(p.batch * p.splits);
  std::vector<Index> work(shares.size());
  for (const Band& band : plan.bands) {
    const auto row = work.begin() + band.row * p.splits, least = std::min_element(row, row + p.splits);
    *least += band.pairs;
    shares[least - work.begin()].push_back(&band);
  }
  return shares;
}

template <class T>
void compute(const FlashBackward& p, int threads) {
  const Plan plan(p, threads, 5);
  const auto shares = share_bands(p, plan);
  const Index tasks = shares.size() * p.key_value_heads;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (plan.threads > 1)
  for (Index task = 0; task < tasks; ++task) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Index share = task / p.key_value_heads, key_head = task % p.key_value_heads;
    const Index row = share / p.splits, split = share % p.splits;
    const Span keys = in_split(p, {0, p.keys}, split);
    for (Index key = keys.start; key < keys.stop; ++key) {
      std::fill_n(at<float>(p.grad_key, key, row, key_head), p.size, 0.f);
      std::fill_n(at<float>(p.grad_value, key, row, key_head), p.size, 0.f);
    }
    for (const Band* band : shares[share]) backward_band<T>(p, *band, plan.key_blocks(*band), key_head, split);
  }
}
