package description

import (
	"fmt"
	"hash/crc32"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// bySite is the checksum as SciDAC defines it, for whole sites that start at first.
func bySite(payload []byte, element int, first int64) (sum Checksum) {
	g := first
	for site := range slices.Chunk(payload, element) {
		crc := crc32.ChecksumIEEE(site)
		sum.A ^= bits.RotateLeft32(crc, int(g%29))
		sum.B ^= bits.RotateLeft32(crc, int(g%31))
		g++
	}
	return sum
}

func noise(seed uint64, n int) []byte {
	p := make([]byte, n)
	random := rand.New(rand.NewPCG(seed, 0))
	for i := range p {
		p[i] = byte(random.Uint32())
	}
	return p
}

func TestPiecesInAnyOrderOnAnyNode(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		element := rapid.OneOf(rapid.IntRange(1, 20), rapid.IntRange(maxFolded-2, maxFolded+2), rapid.Just(576)).Draw(t, "element")
		first := rapid.Int64Range(0, 1<<50).Draw(t, "first site")
		payload := noise(rapid.Uint64().Draw(t, "seed"), element*rapid.IntRange(1, 3*period).Draw(t, "sites"))
		cuts := append(rapid.SliceOfN(rapid.IntRange(0, len(payload)), 0, 30).Draw(t, "cuts"), 0, len(payload))
		slices.Sort(cuts)
		var pieces [][2]int
		for i := range len(cuts) - 1 {
			pieces = append(pieces, [2]int{cuts[i], cuts[i+1]})
		}
		nodes := []*Accumulator{NewAccumulator(int64(element)), NewAccumulator(int64(element))}
		for _, piece := range rapid.Permutation(pieces).Draw(t, "order") {
			node, off := nodes[rapid.IntRange(0, 1).Draw(t, "node")], first*int64(element)+int64(piece[0])
			if rapid.Bool().Draw(t, "overwritten") {
				old := noise(1, piece[1]-piece[0])
				node.Add(off, old)
				node.Sum()
				nodes[0].Add(off, old)
			}
			node.Add(off, payload[piece[0]:piece[1]])
		}
		if got, want := nodes[0].Sum().Merge(nodes[1].Sum()), bySite(payload, element, first); got != want {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func BenchmarkAccumulator(b *testing.B) {
	p := noise(0, 1<<20)
	for _, element := range []int64{1, 8, 72, 256, 264, 576, 4096} {
		b.Run(fmt.Sprint(element), func(b *testing.B) {
			a := NewAccumulator(element)
			b.SetBytes(int64(len(p)))
			for b.Loop() {
				a.Add(3, p)
			}
		})
	}
}
