// Which queries meet which keys. Work is cut at the documents' ends, so another document's keys are never read.

constexpr Index BLOCK = 64;       // the queries of one head in a panel, and the keys that they meet at a time
constexpr Index MOST_PANELS = 8;  // that share one copy of a block of keys
constexpr Index MIN_THREADED_PRODUCTS = 1 << 18;

struct Span {
  Index start, stop;

  Index size() const { return stop - start; }
};

// Neighbouring tokens with one segment id.
struct Run {
  Index segment;
  Span tokens;
};

inline std::vector<Run> runs_of(const Array& segments, Index row, Index length) {
  if (!segments.data) return {{1, {0, length}}};
  const Index* ids = at<Index>(segments, row);
  std::vector<Run> runs;
  for (Index token = 0; token < length; ++token) {
    if (runs.empty() || runs.back().segment != ids[token]) runs.push_back({ids[token], {token, token}});
    ++runs.back().tokens.stop;
  }
  return runs;
}

// The keys that causality and the window show to at least one of these queries.
inline Span visible_keys(const Flash& p, Span queries, Span keys) {
  if (p.causal) keys.stop = std::min(keys.stop, queries.stop + p.query_offset);
  keys.start = std::max(keys.start, queries.start + p.query_offset - p.window + 1);
  return keys;
}

// The start of a block, up to the last key that one of these queries sees. It is empty if they see none.
inline Span keys_to_meet(const Flash& p, Span queries, Span block) {
  const Span visible = visible_keys(p, queries, block);
  return {block.start, visible.size() > 0 ? visible.stop : block.start};
}

struct Panel {
  Index member;  // which of the query heads that read one K/V head
  Span queries;
};

// Some panels of one document, which go over its keys together. Every K/V head has the same bands.
struct Band {
  Index row, segment;
  std::vector<Panel> panels;
  Index pairs = 0;  // of a query and a key, as a measure of the work

  Span queries() const { return {panels.front().queries.start, panels.back().queries.stop}; }
};

class Plan {
 public:
  std::vector<Band> bands;  // the longest first, so that the threads end together
  int threads;

  // `matrices` says how many [BLOCK, head size] matrices a panel keeps.
  OUT_OF_LINE Plan(const Flash& p, int most_threads, Index matrices) : p_(p) {
    const Index panels = p.batch * p.heads * ((p.queries + BLOCK - 1) / BLOCK);
    const Index fitting = CACHED_OPERANDS / (matrices * BLOCK * padded(p.size));
    const Index band_size = std::clamp<Index>(std::min(fitting, panels / (4 * most_threads)), 1, MOST_PANELS);
    for (Index row = 0; row < p.batch; ++row) {
      key_runs_.push_back(runs_of(p.key_segments, row, p.keys));
      for (const Run& run : runs_of(p.query_segments, row, p.queries)) add_bands(row, run, band_size);
    }
    Index pairs = 0;
    for (Band& band : bands) {
      for (const Span block : key_blocks(band))
        for (const Panel& panel : band.panels)
          band.pairs += panel.queries.size() * keys_to_meet(p, panel.queries, block).size();
      pairs += band.pairs;
    }
    std::stable_sort(bands.begin(), bands.end(), is_longer);
    threads = pairs * p.key_value_heads * p.size < MIN_THREADED_PRODUCTS ? 1 : most_threads;
  }

  // Blocks count from their document's start, so a result depends neither on padding nor on the size of the bands.
  OUT_OF_LINE std::vector<Span> key_blocks(const Band& band) const {
    std::vector<Span> blocks;
    for (const Run& run : key_runs_[band.row]) {
      if (run.segment != band.segment || run.segment == 0) continue;
      const Span keys = visible_keys(p_, band.queries(), run.tokens);
      if (keys.size() <= 0) continue;
      for (Index start = keys.start - (keys.start - run.tokens.start) % BLOCK; start < keys.stop; start += BLOCK)
        blocks.push_back({start, std::min(keys.stop, start + BLOCK)});
    }
    return blocks;
  }

 private:
  static bool is_longer(const Band& one, const Band& other) { return one.pairs > other.pairs; }

  void add_bands(Index row, const Run& run, Index band_size) {
    Index count = 0;
    for (Index start = run.tokens.start; start < run.tokens.stop; start += BLOCK)
      for (Index member = 0; member < p_.heads / p_.key_value_heads; ++member) {
        if (count++ % band_size == 0) bands.push_back({row, run.segment, {}});
        bands.back().panels.push_back({member, {start, std::min(start + BLOCK, run.tokens.stop)}});
      }
  }

  const Flash& p_;
  std::vector<std::vector<Run>> key_runs_;  // by row
};
