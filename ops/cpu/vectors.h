// Vectors of WIDTH floats, in the notation that GCC and Clang share, and the three types that are stored.

#define INLINE inline __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))  // for code whose copies would only slow the build

typedef float Floats __attribute__((vector_size(4 * WIDTH)));
typedef std::int32_t Ints __attribute__((vector_size(4 * WIDTH)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * WIDTH)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * WIDTH)));

struct Half {
  std::uint16_t bits;
};
struct Brain {
  std::uint16_t bits;
};

template <class To, class From>
INLINE To read_as(const From* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class T>
INLINE T* at(const Array& array, Index i = 0, Index j = 0, Index k = 0) {
  return static_cast<T*>(array.data) + offset(array, i, j, k);
}

INLINE Index padded(Index count) { return (count + WIDTH - 1) / WIDTH * WIDTH; }

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats load(const float* from) { return read_as<Floats>(from); }

INLINE Floats load(const Brain* from) { return (Floats)(__builtin_convertvector(read_as<Shorts>(from), Ints) << 16); }

INLINE Floats load(const Half* from) {
  const Ints half = __builtin_convertvector(read_as<Shorts>(from), Ints), exponent = half & 0x7c00;
  const Ints normal = ((half & 0x7fff) << 13) + (112 << 23);
  const Ints tiny = (Ints)((Floats)(normal + (1 << 23)) - 0x1p-14f);
  const Ints size = exponent == 0 ? tiny : exponent == 0x7c00 ? normal + (112 << 23) : normal;
  return (Floats)(size | (half & 0x8000) << 16);
}

template <class T>
OUT_OF_LINE Floats load_tail(const T* from, Index count) {
  T some[WIDTH] = {};
  std::memcpy(some, from, count * sizeof(T));
  return load(some);
}

// Reads no further than `count` elements, and gives zeros for the rest.
template <class T>
INLINE Floats load(const T* from, Index count) {
  return __builtin_expect(count >= WIDTH, 1) ? load(from) : load_tail(from, count);
}

INLINE void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

// `to` has room for a whole number of vectors.
template <class T>
INLINE void widen(float* to, const T* from, Index count) {
  for (Index i = 0; i < count; i += WIDTH) store(to + i, load(from + i, count - i));
}

template <class T>
INLINE float widened(const T* from) {
  if constexpr (std::is_same_v<T, float>) return *from;
  if constexpr (std::is_same_v<T, Brain>) {
    const std::uint32_t bits = std::uint32_t(from->bits) << 16;
    return read_as<float>(&bits);
  }
  return load(from, 1)[0];
}

// Each rounds to the nearest, and a tie to even.
INLINE void narrow(float* to, float value) { *to = value; }

INLINE void narrow(Brain* to, float value) {
  const auto bits = read_as<std::uint32_t>(&value);
  to->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void narrow(Half* to, float value) {
  const auto bits = read_as<std::uint32_t>(&value), size = bits & 0x7fffffff;
  const float shifted = std::fabs(value) + 0.5f;  // its last place is that of a subnormal half
  std::uint32_t half = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  if (size < (113 << 23)) half = read_as<std::uint32_t>(&shifted) - (126 << 23);
  if (size >= (143 << 23)) half = value != value ? 0x7e00 : 0x7c00;
  to->bits = half | (bits >> 16 & 0x8000);
}

INLINE void store(Brain* to, Floats values) {
  const Bits bits = (Bits)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Shorts halves = __builtin_convertvector(values != values ? Bits{} + 0x7fc0 : rounded, Shorts);
  std::memcpy(to, &halves, sizeof halves);
}

OUT_OF_LINE inline void store(Half* to, Floats values) {
  for (int i = 0; i < WIDTH; ++i) narrow(to + i, values[i]);
}

template <class T>
OUT_OF_LINE void store_tail(T* to, Floats values, Index count) {
  T all[WIDTH];
  store(all, values);
  std::memcpy(to, all, count * sizeof(T));
}

// Writes no further than `count` elements.
template <class T>
INLINE void store(T* to, Floats values, Index count) {
  __builtin_expect(count >= WIDTH, 1) ? store(to, values) : store_tail(to, values, count);
}

// Every second lane of `a` and then of `b`, from lane FIRST.
template <int FIRST, int... LANE>
INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * LANE + FIRST)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * LANE + FIRST)...});
#endif
}

template <int FIRST>
INLINE Floats alternate(Floats a, Floats b) {
  return alternate<FIRST>(a, b, std::make_integer_sequence<int, WIDTH>());
}

// Lane i < COUNT of the result is the sum of vector i's lanes. COUNT is a power of two, at most WIDTH.
template <int COUNT, int LANES = WIDTH>
INLINE Floats sums(const Floats* vectors) {
  if constexpr (LANES == 1) {
    return vectors[0];
  } else {
    constexpr int HALF = (COUNT + 1) / 2;
    Floats folded[HALF];
    for (int i = 0; i < HALF; ++i) {
      const Floats a = vectors[2 * i], b = vectors[COUNT > 1 ? 2 * i + 1 : 0];
      folded[i] = alternate<0>(a, b) + alternate<1>(a, b);
    }
    return sums<HALF, LANES / 2>(folded);
  }
}

INLINE float sum(Floats values) { return sums<1>(&values)[0]; }

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE float largest(Floats values) {
  for (int lanes = WIDTH; lanes > 1; lanes /= 2)
    values = larger(alternate<0>(values, values), alternate<1>(values, values));
  return values[0];
}

// To about one unit in the last place. It is 0 below -87, stops growing at 88, and keeps a NaN.
INLINE Floats exponential(Floats x) {
  const Ints vanishes = x < -87.f;
  x = x > 88.f ? splat(88.f) : x;
  const Floats shifted = x * 1.44269504f + 0x1.8p23f, twos = shifted - 0x1.8p23f;
  const Floats r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts, the first of which is exact
  Floats series = splat(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return vanishes ? Floats{} : series * (Floats)(((Ints)shifted + 127) << 23);
}

// While it lives, this thread takes subnormal numbers for zero. They are many times slower, and softmax makes many.
struct FlushSubnormals {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

// exp(x) for x below 88, to two units in the last place where x is small. It is 0 from -88 down, and keeps a NaN.
INLINE Floats softmax_weight(Floats x) {
  constexpr float LOG2_E = 1.44269504f, ROUNDER = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  x = larger(splat(-88.f), x);
  const Floats shifted = x * LOG2_E + ROUNDER, fraction = x * LOG2_E - (shifted - ROUNDER);
  Floats power = splat(0.00132647273f);  // a minimax fit of 2^fraction
  for (const float term : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.f})
    power = power * fraction + term;
  return power * (Floats)((Ints)shifted << 23);
}

INLINE Ints lane_numbers() {
  Ints lanes = {};
  for (int lane = 0; lane < WIDTH; ++lane) lanes[lane] = lane;
  return lanes;
}

#undef INLINE
