package engine

import "math/bits"

// horizon, a hundred years, bounds every wait. It keeps instants below 2^53.
const horizon = 100 * 365 * 24 * 3600 * 1_000_000

// mulDiv returns the quotient and remainder of (a*b + c) / d, exactly: a limit
// times a window needs 85 bits. No argument is negative. A quotient of horizon
// or more comes back as (horizon, 0).
func mulDiv(a, b, c, d int64) (quotient, remainder int64) {
	high, low := bits.Mul64(uint64(a), uint64(b))
	low, carry := bits.Add64(low, uint64(c), 0)
	if high += carry; high >= uint64(d) {
		return horizon, 0
	}
	q, r := bits.Div64(high, low, uint64(d))
	if q >= horizon {
		return horizon, 0
	}
	return int64(q), int64(r)
}
