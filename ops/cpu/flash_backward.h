// The backward pass of flash.h. A thread takes one K/V head of one row, or a share of its bands, and alone adds to that
// share's gradients of the keys and values. No sum depends on which thread is first.

struct PanelGradients {
  Right query_rows, grad_rows;        // [BLOCK, size]: the scaled queries, and the output's gradient
  Right query_columns, grad_columns;  // their transposes
  Rows grad_query_columns;
  float* lse;
  float* mean_grad;  // of the weights' gradients under the softmax, which is output . grad
};

template <class T>
OUT_OF_LINE PanelGradients read_panel(const FlashBackward& p, Span queries, Index row, Index head, Workspace& memory) {
  const Index width = padded(p.size), room = operand_room(BLOCK, width), count = queries.size();
  const Rows query_rows = memory.take(BLOCK, width), query_columns = memory.take(width, BLOCK);
  const Rows grad_rows = memory.take(BLOCK, width), grad_columns = memory.take(width, BLOCK);
  Tokens<T>(p.query, queries, row, head, p.size).read_both_ways(query_rows, query_columns, p.scale);
  Tokens<T>(p.grad, queries, row, head, p.size).read_both_ways(grad_rows, grad_columns);
  const PanelGradients panel = {as_right(memory.take(room), query_rows, count, width),
                                as_right(memory.take(room), grad_rows, count, width),
                                as_right(memory.take(room), query_columns, p.size, padded(count)),
                                as_right(memory.take(room), grad_columns, p.size, padded(count)),
                                memory.take(width, BLOCK),
                                memory.take(BLOCK),
                                memory.take(BLOCK)};
  std::fill_n(panel.grad_query_columns.data, width * BLOCK, 0.f);
  std::fill_n(panel.lse, BLOCK, 0.f);
  std::fill_n(panel.mean_grad, BLOCK, 0.f);
  const Tokens<T> outputs(p.output, queries, row, head, p.size);
  for (Index query = 0; query < queries.size(); ++query) {
    Floats products = {};
    for (Index i = 0; i < p.size; i += WIDTH)
      products += load(outputs[query] + i, p.size - i) * load(grad_rows[query] + i);
    panel.mean_grad[query] = sum(products);
    panel.lse[query] = at<float>(p.lse, queries.start + query, row)[head];
  }
  return panel;
}

// One block of keys, and the memory in which a panel meets it.
struct BlockGradients {
  Rows grad_keys, grad_values;  // [BLOCK, size]
  Rows weights, grad_scores;    // [keys, queries]
  float* room;                  // for one of those two as an operand
  Left key_rows, key_columns, value_rows;
};

OUT_OF_LINE void add_gradients(const Flash& p, Span queries, const PanelGradients& panel, Span keys,
                               const BlockGradients& block) {
  const Index count = keys.size(), columns = padded(queries.size()), width = padded(p.size);
  const Rows weights = block.weights, grad_scores = block.grad_scores;
  compute_scores(weights, p, queries, panel.query_columns, keys, block.key_rows);
  multiply(grad_scores, Result::replaces, block.value_rows, panel.grad_columns, count, p.size, columns);
  for (Index i = 0; i < columns; i += WIDTH) {
    const Floats lse = load(panel.lse + i), mean_grad = load(panel.mean_grad + i);
#pragma GCC unroll 4
    for (Index key = 0; key < count; ++key) {
      const Floats weight = softmax_weight(load(weights[key] + i) - lse);
      store(weights[key] + i, weight);
      store(grad_scores[key] + i, weight * (load(grad_scores[key] + i) - mean_grad));
    }
  }
  const Left weight_rows = as_left(block.room, weights.elements(), count, queries.size());
  multiply(block.grad_values, Result::adds, weight_rows, panel.grad_rows, count, queries.size(), width);
  const Left grad_by_key = as_left(block.room, grad_scores.elements(), count, queries.size());
  multiply(block.grad_keys, Result::adds, grad_by_key, panel.query_rows, count, queries.size(), width);
  const Right grad_by_query = as_right(block.room, grad_scores, count, columns);
  multiply(panel.grad_query_columns, Result::adds, block.key_columns, grad_by_query, p.size, count, columns);
}

// Where a split keeps the gradients of some keys.
inline Span in_split(const FlashBackward& p, Span keys, Index split) {
  return {split * p.keys + keys.start, split * p.keys + keys.stop};
}

template <class T>
void backward_band(const FlashBackward& p, const Band& band, const std::vector<Span>& blocks, Index key_head,
                   Index split) {
  const Index width = padded(p.size), count = band.panels.size(), first_head = key_head * (p.heads / p.key_value_heads);
  const Index room = operand_room(BLOCK, width), score_room = operand_room(BLOCK, BLOCK);
  Workspace memory((MOST_PANELS + 1) * (4 * room + (5 * width + 2) * BLOCK) + score_room + 2 * BLOCK * BLOCK);
  const Rows key_rows = memory.take(BLOCK, width), value_rows = memory.take(BLOCK, width);
  float* rooms = memory.take(3 * room);
  BlockGradients block = {memory.take(BLOCK, width), memory.take(BLOCK, width), memory.take(BLOCK, BLOCK),
                          memory.take(BLOCK, BLOCK), memory.take(score_room)};
  PanelGradients panels[MOST_PANELS];
  for (Index n = 0; n < count; ++n)
    panels[n] = read_panel<T>(p, band.panels[n].queries, band.row, first_head + band.panels[n].member, memory);

  for (std::size_t index = 0; index < blocks.size(); ++index) {
    const Span keys = blocks[index], next = blocks[std::min(index + 1, blocks.size() - 1)];
    const Tokens<float> grad_keys(p.grad_key, in_split(p, keys, split), band.row, key_head, p.size);
    const Tokens<float> grad_values(p.grad_value, in_split(p, keys, split), band.row, key_head, p.size);
    Tokens<T>(p.key, keys, band.row, key_head, p.size).read(key_rows);
    Tokens<T>(p.value, keys, band.row, key_head, p.size).read(value_rows);
    block.key_rows = as_left(rooms, key_rows.elements(), keys.size(), p.size);
    block.key_columns = as_left(rooms + room, key_rows.transposed(), p.size, keys.size());
    block.value_rows = as_left(rooms + 2 * room, value_rows.elements(), keys.size(), p.size);
    std::fill_n(block.grad_keys.data, keys.size() * width, 0.f);
    std::fill_n(block.grad_values.data, keys.size() * width, 0.f);
    for (Index n = 0; n < count; ++n) {
      const Span queries = band.panels[n].queries, met = keys_to_meet(p, queries, keys);
      if (!met.size()) continue;
      Tokens<T>(p.key, next, band.row, key_head, p.size).prefetch(n, count);
      Tokens<T>(p.value, next, band.row, key_head, p.size).prefetch(n, count);
      grad_keys.prefetch(n, count), grad_values.prefetch(n, count);
      add_gradients(p, queries, panels[n], met, block);
    }
    grad_keys.add(block.grad_keys), grad_values.add(block.grad_values);
  }

  for (Index n = 0; n < count; ++n) {
    const Panel& panel = band.panels[n];
    const Rows rows = key_rows;  // which are no longer needed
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
    [[maybe_unused]] const ProductUnit unit;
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
