// The forward pass of flash.h. A thread takes one band of one K/V head at a time.

// A panel's softmax over the keys so far. Each matrix has a column for each query.
struct PanelSoftmax {
  Rows queries;   // [size, PANEL], scaled
  Rows weighted;  // [size, PANEL]: the sum of exp(score - peak) x value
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
      if (largest(highest - before) == 0) continue;
      for (Index channel = 0; channel < size; ++channel) store(weighted[channel] + i, load(weighted[channel] + i) * kept);
    }
  }

  // A query that saw no key gets zeros.
  OUT_OF_LINE void normalize(Index columns, Index size) {
    for (Index i = 0; i < columns; i += WIDTH) {
      const Floats totals = load(total + i), factor = totals == 0 ? Floats{} : 1 / totals;
      for (Index channel = 0; channel < size; ++channel) store(weighted[channel] + i, load(weighted[channel] + i) * factor);
    }
  }
};

template <class T>
void forward_band(const FlashForward& p, const Band& band, const std::vector<Span>& blocks, Index key_head) {
  const Index width = padded(p.size), panels = band.panels.size(), first_head = key_head * (p.heads / p.key_value_heads);
  Workspace memory(MOST_PANELS * (2 * width + 2) * PANEL + (2 * KEY_BLOCK + PANEL) * width + KEY_BLOCK * PANEL);
  const Rows keys = memory.take(KEY_BLOCK, width), values = memory.take(KEY_BLOCK, width);
  const Rows scores = memory.take(KEY_BLOCK, PANEL), rows = memory.take(PANEL, width);

  PanelSoftmax softmaxes[MOST_PANELS];
  for (Index n = 0; n < panels; ++n) {
    const Panel& panel = band.panels[n];
    PanelSoftmax& softmax = softmaxes[n];
    softmax = {memory.take(width, PANEL), memory.take(width, PANEL), memory.take(1, PANEL)[0], memory.take(1, PANEL)[0]};
    Tokens<T>(p.query, panel.queries, band.row, first_head + panel.member, p.size).read_both_ways(rows, softmax.queries, p.scale);
    std::fill_n(softmax.weighted.data, width * PANEL, 0.f);
    std::fill_n(softmax.peak, PANEL, std::numeric_limits<float>::lowest());  // -inf minus -inf would be NaN
    std::fill_n(softmax.total, PANEL, 0.f);
  }

  for (std::size_t index = 0; index < blocks.size(); ++index) {
    const Span block = blocks[index], next = blocks[std::min(index + 1, blocks.size() - 1)];
    Tokens<T>(p.key, block, band.row, key_head, p.size).read(keys);
    Tokens<T>(p.value, block, band.row, key_head, p.size).read(values);
    for (Index n = 0; n < panels; ++n) {
      const Span queries = band.panels[n].queries, seen = visible_keys(p, queries, block);
      if (seen.size() <= 0) continue;
      const Index skipped = seen.start - block.start, columns = padded(queries.size());
      Tokens<T>(p.key, next, band.row, key_head, p.size).prefetch(n, panels);
      compute_scores(scores, p, queries, softmaxes[n].queries, seen, {keys[skipped], width});
      softmaxes[n].weigh(scores, seen.size(), columns, p.size);
      Tokens<T>(p.value, next, band.row, key_head, p.size).prefetch(n, panels);
      const Rows seen_values = {values[skipped], width};
      multiply(softmaxes[n].weighted, Result::adds, seen_values.transposed(), scores, p.size, seen.size(), columns);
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
    const Band& band = plan.bands[task / p.key_value_heads];
    forward_band<T>(p, band, plan.key_blocks(band), task % p.key_value_heads);
  }
}
