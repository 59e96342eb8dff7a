/* `lanes` and `words` as the compiler's vectors, on which + - * / and the bit operators work lane by lane. */

typedef float lanes __attribute__((vector_size(4 * LANES)));
typedef unsigned words __attribute__((vector_size(4 * LANES)));

INLINE words bits_of(lanes x) { return (words)x; }
INLINE lanes from_bits(words bits) { return (lanes)bits; }
