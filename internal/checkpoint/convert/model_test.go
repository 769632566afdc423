package convert

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/bits"
	"math/rand/v2"
	"slices"
	"strings"

	"pgregory.net/rapid"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
)

// A model is a rule, worked out one site at a time with none of the product's geometry.
type model struct {
	global, halo               []int
	keep                       []bool
	element, offset, swap      int
	records, subrecord, prefix int
	cOrder, bigMarkers         bool

	// How the array is divided and named.
	cuts              [][]int
	explicit          []bool
	cRanks            bool
	naming            string
	firstRank, digits int
}

func drawModel(t *rapid.T) model {
	m := model{
		cOrder: rapid.Bool().Draw(t, "c order"), swap: rapid.SampledFrom([]int{0, 0, 2, 4, 8}).Draw(t, "swap"),
		offset: rapid.SampledFrom([]int{0, 0, 1, 13, 64, 203}).Draw(t, "offset"), prefix: rapid.SampledFrom([]int{0, 0, 1, 11}).Draw(t, "prefix"),
	}
	m.element = max(m.swap, 1) * rapid.IntRange(1, 3).Draw(t, "words")
	room := 1500 // sites, ghosts included
	dimensions := rapid.IntRange(1, 6).Draw(t, "dimensions")
	for d := range dimensions {
		most := max(1, min(9, room>>(dimensions-d-1)))
		halo := rapid.IntRange(0, min(2, (most-1)/2)).Draw(t, "halo")
		sites := rapid.IntRange(1, most-2*halo).Draw(t, "sites")
		m.global, m.halo, m.keep = append(m.global, sites), append(m.halo, halo), append(m.keep, rapid.Bool().Draw(t, "keep"))
		room /= sites + 2*halo
	}
	if rapid.Bool().Draw(t, "records") {
		m.records = rapid.SampledFrom([]int{1, m.element, max(m.swap, 1)}).Draw(t, "count")
		m.subrecord = rapid.SampledFrom([]int{1 << 30, 7, 64}).Draw(t, "subrecord")
		m.bigMarkers = rapid.Bool().Draw(t, "big markers")
	}
	return m.divide(t)
}

// divide returns the same array on a new grid.
func (m model) divide(t *rapid.T) model {
	m.cuts, m.explicit = make([][]int, len(m.global)), make([]bool, len(m.global))
	room := 12 // ranks
	for _, d := range rapid.Permutation(upTo(len(m.global))).Draw(t, "split first") {
		blocks := rapid.IntRange(1, min(m.global[d], room)).Draw(t, "blocks")
		room /= blocks
		m.cuts[d], m.explicit[d] = slices.Repeat([]int{1}, blocks), rapid.Bool().Draw(t, "explicit")
		for site := range m.global[d] - blocks {
			if m.explicit[d] {
				site = rapid.IntRange(0, blocks-1).Draw(t, "longer")
			}
			m.cuts[d][site%blocks]++
		}
	}
	m.cRanks, m.firstRank = rapid.Bool().Draw(t, "c ranks"), rapid.IntRange(0, 1).Draw(t, "first rank")
	namings := []string{"b.{step}.{rank}", "r{rank}/b.{step}", "all.{step}", "{step}/b"}
	if len(m.global) > 4 {
		namings = namings[:3]
	}
	if m.naming = rapid.SampledFrom(namings).Draw(t, "naming"); m.naming == "{step}/b" {
		m.naming += "_{i}_{j}_{k}_{l}"[:4*len(m.global)]
	}
	return m
}

func upTo(n int) (all []int) {
	for i := range n {
		all = append(all, i)
	}
	return all
}

// places lists the coordinates in a box, in storage order.
func places(shape []int, lastFastest bool) [][]int {
	all := [][]int{nil}
	for _, n := range shape {
		var longer [][]int
		for i := range n * len(all) {
			head, last := all[i%len(all)], i/len(all)
			if lastFastest {
				head, last = all[i/n], i%n
			}
			longer = append(longer, append(slices.Clip(head), last))
		}
		all = longer
	}
	return all
}

func (m model) grid() (grid []int) {
	for _, cuts := range m.cuts {
		grid = append(grid, len(cuts))
	}
	return grid
}

func (m model) stored() []int {
	shape := slices.Clone(m.global)
	for d := range shape {
		if m.keep[d] {
			shape[d] += 2 * m.halo[d]
		}
	}
	return shape
}

func (m model) rule() string {
	list := func(v any) string { return strings.ReplaceAll(fmt.Sprint(v), " ", ", ") }
	order := map[bool]string{false: "fortran", true: "c"}
	cuts, edges := slices.Clone(m.cuts), []string{}
	for d := range cuts {
		if !m.explicit[d] {
			cuts[d] = nil
		}
		edges = append(edges, map[bool]string{false: `"periodic"`, true: `"keep"`}[m.keep[d]])
	}
	text := fmt.Sprintf(`[[array]]
blocks = %q
file = "g/{step}.lat"
global = %s
grid = %s
cuts = %s
halo = %s
edge = %s
element = %d
order = %q
rank_order = %q
offset = %d
swap = %d
prefix = %d
first_rank = %d
prefix_portable = true
`, m.naming, list(m.global), list(m.grid()), list(cuts), list(m.halo), list(edges), m.element,
		order[m.cOrder], order[m.cRanks], m.offset, m.swap, m.prefix, m.firstRank)
	if m.records > 0 {
		text += fmt.Sprintf("records = %d\nsubrecord = %d\nmarker_order = %q\n",
			m.records, m.subrecord, map[bool]string{false: "little", true: "big"}[m.bigMarkers])
	}
	return text
}

func (m model) payload(seed uint64) []byte {
	return noise(seed, len(places(m.stored(), false))*m.element)
}

func noise(seed uint64, n int) []byte {
	p := make([]byte, n)
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	_, _ = rand.NewChaCha8(key).Read(p) // it cannot fail
	return p
}

// blocks returns the files that the ranks write for step 7. Stale makes the ghost sites that are copies
// of other sites wrong, as in a code that dumps before its exchange.
func (m model) blocks(payload []byte, prefix func(rank int) []byte, stale bool) map[string][]byte {
	files := map[string][]byte{}
	for rank, coords := range places(m.grid(), m.cRanks) {
		number := func(n int) string { return fmt.Sprintf("%0*d", m.digits, n+m.firstRank) }
		name := strings.NewReplacer("{step}", "7", "{rank}", number(rank)).Replace(m.naming)
		for d, c := range coords[:min(4, len(coords))] {
			name = strings.ReplaceAll(name, "{"+"ijkl"[d:d+1]+"}", number(c))
		}
		files[name] = slices.Concat(files[name], prefix(rank), m.frame(m.body(payload, coords, stale)))
	}
	return files
}

func (m model) body(payload []byte, coords []int, stale bool) (body []byte) {
	stored, local, start := m.stored(), make([]int, len(coords)), make([]int, len(coords))
	for d, c := range coords {
		local[d] = m.cuts[d][c] + 2*m.halo[d]
		for _, before := range m.cuts[d][:c] {
			start[d] += before
		}
	}
	for _, place := range places(local, m.cOrder) {
		index, copied := 0, false
		for i := range place {
			d := len(place) - 1 - i // slowest first
			if m.cOrder {
				d = i
			}
			x := start[d] + place[d] - m.halo[d]
			ghost, outside := place[d] < m.halo[d] || place[d] >= local[d]-m.halo[d], x < 0 || x >= m.global[d]
			if m.keep[d] {
				x, ghost = x+m.halo[d], ghost && (!outside || x < 0 && coords[d] > 0 || x > 0 && coords[d] < len(m.cuts[d])-1)
			}
			index, copied = index*stored[d]+(x+4*stored[d])%stored[d], copied || ghost
		}
		site := slices.Clone(payload[index*m.element:][:m.element])
		for word := range slices.Chunk(site, max(m.swap, 1)) {
			slices.Reverse(word)
		}
		if stale && copied {
			site[0]++
		}
		body = append(body, site...)
	}
	return body
}

func (m model) frame(body []byte) (framed []byte) {
	if m.records == 0 {
		return body
	}
	marker := func(length int, negative bool) []byte {
		if negative {
			length = -length
		}
		if m.bigMarkers {
			return binary.BigEndian.AppendUint32(nil, uint32(length))
		}
		return binary.LittleEndian.AppendUint32(nil, uint32(length))
	}
	for record := range slices.Chunk(body, len(body)/m.records) {
		parts := slices.Collect(slices.Chunk(record, m.subrecord))
		for i, part := range parts {
			framed = append(framed, slices.Concat(marker(len(part), i < len(parts)-1), part, marker(len(part), i > 0))...)
		}
	}
	return framed
}

func scidac(payload []byte, element int) (sum description.Checksum) {
	for g := range len(payload) / element {
		crc := crc32.ChecksumIEEE(payload[g*element:][:element])
		sum.A ^= bits.RotateLeft32(crc, g%29)
		sum.B ^= bits.RotateLeft32(crc, g%31)
	}
	return sum
}
