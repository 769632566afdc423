package infer

import (
	"fmt"
	"math"
	"math/bits"
	"strings"

	"github.com/lexfs/lexfs/internal/checkpoint/npy"
)

// A number says how to read a field's bytes.
type number struct {
	kind  byte  // 'f', 'i' or 'u', or 0 for bytes that can only be compared
	size  int64 // of one word
	big   bool
	unit  int64  // a site is a multiple of this: two words for a complex type
	dtype string // for the rule; empty if the values do not show it
	given bool   // by the user or a header, and not guessed
}

var opaque = number{size: 1, unit: 1}

func word(kind byte, size int64, big bool) number {
	n := number{kind: kind, size: size, big: big, unit: size}
	if n.dtype = fmt.Sprintf("%c%d", kind, size); big {
		n.dtype = ">" + n.dtype
	}
	return n
}

func parseNumber(dtype string) (number, error) {
	t, err := npy.ParseType(strings.TrimSpace(dtype))
	return numberOf(t), err
}

func numberOf(t npy.Type) number {
	n := word(t.Kind, t.Size, t.Big)
	if n.given = true; n.kind == 'c' {
		n.kind, n.size = 'f', t.Word()
	}
	if !strings.ContainsRune("fiu", rune(n.kind)) || n.size > 8 || n.kind == 'f' && n.size < 4 {
		n.kind, n.size = 0, 1
	}
	return n
}

func (n number) value(word uint64) float64 {
	spare := 64 - 8*n.size
	if n.big {
		word = bits.ReverseBytes64(word) >> spare
	}
	switch {
	case n.kind == 'f' && n.size == 8:
		return math.Float64frombits(word)
	case n.kind == 'f':
		return float64(math.Float32frombits(uint32(word)))
	case n.kind == 'i':
		return float64(int64(word<<spare) >> spare)
	}
	return float64(word)
}

// rounding is how far rounding alone can move a few sums of values whose magnitudes add up to scale.
func (n number) rounding(scale float64) float64 {
	switch {
	case n.kind != 'f':
		return 2
	case n.size == 4:
		return scale * 0x1p-22
	}
	return scale * 0x1p-51
}

// likely reports whether a program would hold this value, which is not zero. Random bits seldom pass.
func (n number) likely(word uint64) bool {
	v := math.Abs(n.value(word))
	switch {
	case n.kind != 'f':
		return v < float64(int64(1)<<(n.size*5+4))
	case n.size == 4:
		return v > 1e-14 && v < 1e14
	}
	return v > 1e-40 && v < 1e40
}

func (n number) allLikely(b *span) bool {
	for i := range sample(b.size/n.size, thorough) {
		if w := b.word(i*n.size, n.size); w != 0 && !n.likely(w) {
			return false
		}
	}
	return true
}

// guessNumber finds the type that makes nearly all of the values likely, and how many values it saw.
// Pairs of narrow numbers pass for wide ones, so the narrow are tried first.
func guessNumber(blocks []span) (number, int) {
	for _, n := range []number{
		word('f', 4, false), word('f', 4, true), word('f', 8, false), word('f', 8, true),
		word('i', 4, false), word('i', 8, false), word('i', 4, true), word('i', 8, true),
	} {
		var seen [2]int // in even and odd places
		likely, whole := 0, true
		for rank := range sample(int64(len(blocks)), 4) {
			b := &blocks[rank]
			whole = whole && b.size%n.size == 0
			for pair := range sample((b.size/n.size+1)/2, 64) {
				for i := 2 * pair; i < min(2*pair+2, b.size/n.size); i++ {
					if w := b.word(i*n.size, n.size); w != 0 && n.value(w) != 0 {
						seen[i%2]++
						if n.likely(w) {
							likely++
						}
					}
				}
			}
		}
		// Half of a wide number is often zero, and the other half then passes for a narrow one.
		halves := n.size == 4 && blocks[0].size%8 == 0 && min(seen[0], seen[1])*4 < max(seen[0], seen[1])
		if all := seen[0] + seen[1]; whole && !halves && all > 0 && likely*10 >= all*9 {
			if n.kind != 'f' {
				n.dtype = "" // the values show neither the sign nor, for certain, the width
			}
			return n, all
		}
	}
	return opaque, 0
}
