package description

import (
	"crypto/subtle"
	"fmt"
	"hash/crc32"
	"math/bits"
	"sync"
)

// Checksum is the SciDAC pair. With c the CRC-32 of the site at position g of the payload, A is the XOR
// over all sites of c rotated left by g mod 29, and B the same with 31.
//
// A Checksum may also be a partial sum: the shares of disjoint pieces merge, in any order, to the whole.
type Checksum struct{ A, B uint32 }

// Merge returns the sum of two shares. Merging a share again takes it out.
func (c Checksum) Merge(o Checksum) Checksum { return Checksum{c.A ^ o.A, c.B ^ o.B} }

func (c Checksum) String() string { return fmt.Sprintf("%08x %08x", c.A, c.B) }

func (c *Checksum) addSite(site int64, crc uint32) {
	c.A ^= bits.RotateLeft32(crc, int(site%29))
	c.B ^= bits.RotateLeft32(crc, int(site%31))
}

const (
	// period is the distance between sites that are rotated alike.
	period = 29 * 31
	// maxFolded is the largest element for which XOR into a cached buffer beats a CRC call for each site.
	maxFolded = 256
)

var folds sync.Pool // of *[]byte, all zero

// Accumulator sums pieces of a payload, which may come in any order and split sites anywhere. It is for
// one goroutine at a time.
//
// It rests on CRC-32 being affine. A piece of a site contributes the CRC register that it would leave at
// the site's end were the rest zeros, so no piece waits for its neighbours; the constant term goes with the
// piece that holds the site's first byte. For the same reason small sites a period apart can be XORed
// together first, and only one period's CRCs taken.
type Accumulator struct {
	element int64
	few     bool // there are too few sites to be worth folding
	sum     Checksum
	starts  Checksum // bit r: an odd number of the sites begun are rotated by r
	fold    *[]byte
}

// NewAccumulator returns an empty sum for sites of the given positive size.
func NewAccumulator(element int64) *Accumulator { return &Accumulator{element: element} }

// Add sums p, which lies at off in the payload (not counting the file's offset). Adding the same bytes
// again takes them out, so an overwrite is an Add of the old bytes and an Add of the new.
func (a *Accumulator) Add(off int64, p []byte) {
	if len(p) == 0 {
		return
	}
	a.starts = a.starts.Merge(a.startsBelow(off)).Merge(a.startsBelow(off + int64(len(p))))
	if a.element > maxFolded || a.few {
		a.addSites(off, p)
		return
	}
	size := period * a.element
	if a.fold == nil {
		a.fold = newFold(size)
	}
	for at := off % size; len(p) > 0; at = 0 {
		rest := (*a.fold)[at:]
		p = p[subtle.XORBytes(rest, rest, p):]
	}
}

// Sum returns the share of all that was added, and gives back the accumulator's scratch memory. More may
// be added afterwards.
func (a *Accumulator) Sum() Checksum {
	if a.fold != nil {
		a.addSites(0, *a.fold)
		clear(*a.fold)
		folds.Put(a.fold)
		a.fold = nil
	}
	sum, zeros := a.sum, ^advance(^uint32(0), a.element)
	for r := range 31 {
		rotated := bits.RotateLeft32(zeros, r)
		sum.A ^= rotated * (a.starts.A >> r & 1)
		sum.B ^= rotated * (a.starts.B >> r & 1)
	}
	return sum
}

func newFold(size int64) *[]byte {
	if fold, ok := folds.Get().(*[]byte); ok && int64(cap(*fold)) >= size {
		*fold = (*fold)[:size]
		return fold
	}
	return new(make([]byte, size))
}

// addSites adds the linear part of each site's CRC.
func (a *Accumulator) addSites(off int64, p []byte) {
	site, left := off/a.element, a.element-off%a.element
	for len(p) > 0 {
		n := min(left, int64(len(p)))
		register := ^crc32.Update(^uint32(0), crc32.IEEETable, p[:n])
		a.sum.addSite(site, advance(register, left-n))
		p, site, left = p[n:], site+1, a.element
	}
}

// startsBelow gives, for each rotation, the parity of the number of sites that begin before off.
func (a *Accumulator) startsBelow(off int64) Checksum {
	if off == 0 {
		return Checksum{}
	}
	sites := uint64((off-1)/a.element + 1)
	parities := func(m uint64) uint32 {
		return uint32((1<<(sites%m) - 1) ^ (sites/m&1)*(1<<m-1))
	}
	return Checksum{parities(29), parities(31)}
}

// advance returns the CRC register after n more zero bytes.
func advance(register uint32, n int64) uint32 {
	for ; n != 0; n &= n - 1 {
		register = multiply(register, zeroPowers[bits.TrailingZeros64(uint64(n))])
	}
	return register
}

// zeroPowers[k] is the polynomial by which 2^k zero bytes multiply the register.
var zeroPowers = func() (powers [63]uint32) {
	powers[0] = 1 << (31 - 8)
	for k := 1; k < len(powers); k++ {
		powers[k] = multiply(powers[k-1], powers[k-1])
	}
	return powers
}()

// multiply multiplies modulo the CRC's polynomial. The highest bit is the constant term.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b * (a >> 31)
		b = b>>1 ^ crc32.IEEE*(b&1)
	}
	return product
}
