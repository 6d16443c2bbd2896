// The forward pass of flash.h. A thread takes one band of one K/V head at a time.

// A panel's softmax over the keys so far. Each matrix has a column for each query.
struct PanelSoftmax {
  Right queries;  // [size, BLOCK], scaled
  Rows weighted;  // [size, BLOCK]: the sum of exp(score - peak) x value
  float *peak, *total;

  // Turns the scores into exp(score - peak), and brings the earlier sums to the new peak.
  OUT_OF_LINE void weigh(Rows scores, Index keys, Index columns, Index size) {
    for (Index i = 0; i < columns; i += WIDTH) {
      const Floats before = load(peak + i);
      Floats peaks[4] = {before, before, before, before};  // four chains, since each step waits for the last
      Index key = 0;
      for (; key + 4 <= keys; key += 4)
        for (int chain = 0; chain < 4; ++chain) peaks[chain] = larger(peaks[chain], load(scores[key + chain] + i));
      for (; key < keys; ++key) peaks[0] = larger(peaks[0], load(scores[key] + i));
      const Floats highest = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));

      Floats added = {};
#pragma GCC unroll 4
      for (key = 0; key < keys; ++key) {
        const Floats weight = softmax_weight(load(scores[key] + i) - highest);
        store(scores[key] + i, weight);
        added += weight;
      }
      const Floats kept = softmax_weight(before - highest);
      store(peak + i, highest);
      store(total + i, load(total + i) * kept + added);
      if (sum(highest - before) == 0) continue;  // in a maximum, one query's NaN could hide another's rise
      for (Index channel = 0; channel < size; ++channel)
        store(weighted[channel] + i, load(weighted[channel] + i) * kept);
    }
  }

  // A query that saw no key gets zeros.
  OUT_OF_LINE void normalize(Index columns, Index size) {
    for (Index i = 0; i < columns; i += WIDTH) {
      const Floats totals = load(total + i), factor = totals == 0 ? Floats{} : 1 / totals;
      for (Index channel = 0; channel < size; ++channel)
        store(weighted[channel] + i, load(weighted[channel] + i) * factor);
    }
  }
};

template <class T>
void forward_band(const FlashForward& p, const Band& band, const std::vector<Span>& blocks, Index key_head) {
  const Index width = padded(p.size), panels = band.panels.size(),
              first_head = key_head * (p.heads / p.key_value_heads);
  const Index room = operand_room(BLOCK, width), score_room = operand_room(BLOCK, BLOCK);
  Workspace memory((MOST_PANELS + 2) * (room + (2 * width + 2) * BLOCK) + score_room + BLOCK * BLOCK);
  const Rows keys = memory.take(BLOCK, width), values = memory.take(BLOCK, width);
  const Rows scores = memory.take(BLOCK, BLOCK), rows = memory.take(BLOCK, width);
  float *key_room = memory.take(room), *value_room = memory.take(room), *weight_room = memory.take(score_room);

  PanelSoftmax softmaxes[MOST_PANELS];
  for (Index n = 0; n < panels; ++n) {
    const Panel& panel = band.panels[n];
    const Rows columns = memory.take(width, BLOCK);
    Tokens<T>(p.query, panel.queries, band.row, first_head + panel.member, p.size)
        .read_both_ways(rows, columns, p.scale);
    PanelSoftmax& softmax = softmaxes[n];
    softmax = {as_right(memory.take(room), columns, p.size, padded(panel.queries.size())), memory.take(width, BLOCK),
               memory.take(BLOCK), memory.take(BLOCK)};
    std::fill_n(softmax.weighted.data, width * BLOCK, 0.f);
    std::fill_n(softmax.peak, BLOCK, std::numeric_limits<float>::lowest());  // -inf minus -inf would be NaN
    std::fill_n(softmax.total, BLOCK, 0.f);
  }

  for (std::size_t index = 0; index < blocks.size(); ++index) {
    const Span block = blocks[index], next = blocks[std::min(index + 1, blocks.size() - 1)];
    Tokens<T>(p.key, block, band.row, key_head, p.size).read(keys);
    Tokens<T>(p.value, block, band.row, key_head, p.size).read(values);
    const Left key_rows = as_left(key_room, keys.elements(), block.size(), p.size);
    const Left value_columns = as_left(value_room, values.transposed(), p.size, block.size());
    for (Index n = 0; n < panels; ++n) {
      const Span queries = band.panels[n].queries, met = keys_to_meet(p, queries, block);
      const Index columns = padded(queries.size());
      if (!met.size()) continue;
      Tokens<T>(p.key, next, band.row, key_head, p.size).prefetch(n, panels);
      compute_scores(scores, p, queries, softmaxes[n].queries, met, key_rows);
      softmaxes[n].weigh(scores, met.size(), columns, p.size);
      Tokens<T>(p.value, next, band.row, key_head, p.size).prefetch(n, panels);
      const Right weights = as_right(weight_room, scores, met.size(), columns);
      multiply(softmaxes[n].weighted, Result::adds, value_columns, weights, p.size, met.size(), columns);
    }
  }

  for (Index n = 0; n < panels; ++n) {
    const Span queries = band.panels[n].queries;
    const Index head = first_head + band.panels[n].member;
    PanelSoftmax& softmax = softmaxes[n];
    softmax.normalize(padded(queries.size()), p.size);
    transpose(rows, softmax.weighted, width, padded(queries.size()));
    Tokens<T>(p.output, queries, band.row, head, p.size).write(rows);
    for (Index i = 0; i < queries.size(); ++i)
      at<float>(p.lse, queries.start + i, band.row)[head] = softmax.peak[i] + std::log(softmax.total[i]);
  }
}

template <class T>
void compute(const FlashForward& p, int threads) {
  const Plan plan(p, threads, 2);
  const Index tasks = plan.bands.size() * p.key_value_heads;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (plan.threads > 1)
  for (Index task = 0; task < tasks; ++task) {
    [[maybe_unused]] const FlushSubnormals flush;
    [[maybe_unused]] const ProductUnit unit;
    const Band& band = plan.bands[task / p.key_value_heads];
    forward_band<T>(p, band, plan.key_blocks(band), task % p.key_value_heads);
  }
}
