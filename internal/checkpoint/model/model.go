// Package model is the slow, obvious version of a rule that tests compare the product with.
package model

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

// A Rule is worked out one site at a time with none of the product's geometry.
type Rule struct {
	Global, Halo               []int
	HighHalo                   []int // where it differs from Halo; nil if nowhere
	Keep                       []bool
	Element, Offset, Swap      int
	Records, Subrecord, Prefix int
	COrder, BigMarkers         bool

	// How the array is divided and named.
	Cuts              [][]int
	Explicit          []bool
	CRanks            bool
	Naming            string
	FirstRank, Digits int
}

// Plain returns a rule with only the required keys, in Fortran order.
func Plain(element int, global []int, grid ...int) Rule {
	n := len(global)
	m := Rule{Global: global, Element: element, Halo: make([]int, n), Keep: make([]bool, n), Explicit: make([]bool, n), Naming: "b.{step}.{rank}"}
	for d, blocks := range grid {
		m.Cuts = append(m.Cuts, make([]int, blocks))
		for site := range global[d] {
			m.Cuts[d][site%blocks]++
		}
	}
	return m
}

// Draw returns a small rule of 1 to 6 dimensions with any of the keys.
func Draw(t *rapid.T) Rule {
	m := Rule{
		COrder: rapid.Bool().Draw(t, "c order"), Swap: rapid.SampledFrom([]int{0, 0, 2, 4, 8}).Draw(t, "swap"),
		Offset: rapid.SampledFrom([]int{0, 0, 1, 13, 64, 203}).Draw(t, "offset"), Prefix: rapid.SampledFrom([]int{0, 0, 1, 11}).Draw(t, "prefix"),
	}
	m.Element = max(m.Swap, 1) * rapid.IntRange(1, 3).Draw(t, "words")
	room := 1500 // sites, ghosts included
	dimensions := rapid.IntRange(1, 6).Draw(t, "dimensions")
	for d := range dimensions {
		most := max(1, min(9, room>>(dimensions-d-1)))
		halo := rapid.IntRange(0, min(2, (most-1)/2)).Draw(t, "halo")
		sites := rapid.IntRange(1, most-2*halo).Draw(t, "sites")
		m.Global, m.Halo, m.Keep = append(m.Global, sites), append(m.Halo, halo), append(m.Keep, rapid.Bool().Draw(t, "keep"))
		room /= sites + 2*halo
	}
	if rapid.Bool().Draw(t, "records") {
		m.Records = rapid.SampledFrom([]int{1, m.Element, max(m.Swap, 1)}).Draw(t, "count")
		m.Subrecord = rapid.SampledFrom([]int{1 << 30, 7, 64}).Draw(t, "subrecord")
		m.BigMarkers = rapid.Bool().Draw(t, "big markers")
	}
	return m.Divide(t)
}

// Divide returns the same array on a new grid.
func (m Rule) Divide(t *rapid.T) Rule {
	m.Cuts, m.Explicit = make([][]int, len(m.Global)), make([]bool, len(m.Global))
	room := 12 // ranks
	for _, d := range rapid.Permutation(upTo(len(m.Global))).Draw(t, "split first") {
		blocks := rapid.IntRange(1, min(m.Global[d], room)).Draw(t, "blocks")
		room /= blocks
		m.cut(t, d, blocks)
	}
	m.CRanks, m.FirstRank = rapid.Bool().Draw(t, "c ranks"), rapid.IntRange(0, 1).Draw(t, "first rank")
	namings := []string{"b.{step}.{rank}", "r{rank}/b.{step}", "all.{step}", "{step}/b"}
	if len(m.Global) > 4 {
		namings = namings[:3]
	}
	if m.Naming = rapid.SampledFrom(namings).Draw(t, "naming"); m.Naming == "{step}/b" {
		m.Naming += "_{i}_{j}_{k}_{l}"[:4*len(m.Global)]
	}
	return m
}

func (m Rule) cut(t *rapid.T, d, blocks int) {
	m.Cuts[d], m.Explicit[d] = slices.Repeat([]int{1}, blocks), rapid.Bool().Draw(t, "explicit")
	for site := range m.Global[d] - blocks {
		if m.Explicit[d] {
			site = rapid.IntRange(0, blocks-1).Draw(t, "longer")
		}
		m.Cuts[d][site%blocks]++
	}
}

func (m Rule) high(d int) int {
	if m.HighHalo == nil {
		return m.Halo[d]
	}
	return m.HighHalo[d]
}

func sum(numbers []int) (total int) {
	for _, n := range numbers {
		total += n
	}
	return total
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

// Grid returns the blocks in each dimension.
func (m Rule) Grid() (grid []int) {
	for _, cuts := range m.Cuts {
		grid = append(grid, len(cuts))
	}
	return grid
}

func (m Rule) stored() []int {
	shape := slices.Clone(m.Global)
	for d := range shape {
		if m.Keep[d] {
			shape[d] += m.Halo[d] + m.high(d)
		}
	}
	return shape
}

// Text returns the rules file. The final name is g/{step}.lat.
func (m Rule) Text() string {
	text := m.ruleKeys() + strings.Join(m.arrayKeys(), "\n") + fmt.Sprintf("\nprefix = %d\n", m.Prefix)
	if m.Records > 0 {
		text += fmt.Sprintf("records = %d\n", m.Records)
	}
	return text
}

func list(v any) string { return strings.ReplaceAll(fmt.Sprint(v), " ", ", ") }

func (m Rule) ruleKeys() string {
	order := map[bool]string{false: "fortran", true: "c"}
	return fmt.Sprintf(`[[array]]
blocks = %q
file = "g/{step}.lat"
grid = %s
order = %q
rank_order = %q
offset = %d
first_rank = %d
prefix_portable = true
subrecord = %d
marker_order = %q
`, m.Naming, list(m.Grid()), order[m.COrder], order[m.CRanks], m.Offset, m.FirstRank, m.Subrecord, map[bool]string{false: "little", true: "big"}[m.BigMarkers])
}

func (m Rule) arrayKeys() []string {
	cuts, edges, halos := slices.Clone(m.Cuts), []string{}, []any{}
	for d := range cuts {
		if !m.Explicit[d] {
			cuts[d] = nil
		}
		edges = append(edges, map[bool]string{false: `"periodic"`, true: `"keep"`}[m.Keep[d]])
		if halos = append(halos, m.Halo[d]); m.high(d) != m.Halo[d] {
			halos[d] = []int{m.Halo[d], m.high(d)}
		}
	}
	return []string{
		"global = " + list(m.Global), "cuts = " + list(cuts), "halo = " + list(halos), "edge = " + list(edges),
		fmt.Sprint("element = ", m.Element), fmt.Sprint("swap = ", m.Swap),
	}
}

// Payload returns sites for the global file.
func (m Rule) Payload(seed uint64) []byte {
	return Noise(seed, len(places(m.stored(), false))*m.Element)
}

// InCOrder returns the sites of a payload with the last dimension fastest.
func (m Rule) InCOrder(payload []byte) (sites []byte) {
	stored := places(m.stored(), m.COrder)
	for _, place := range places(m.stored(), true) {
		at := slices.IndexFunc(stored, func(other []int) bool { return slices.Equal(place, other) })
		sites = append(sites, payload[at*m.Element:][:m.Element]...)
	}
	return sites
}

// Noise returns bytes that depend only on the seed.
func Noise(seed uint64, n int) []byte {
	p := make([]byte, n)
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	_, _ = rand.NewChaCha8(key).Read(p) // it cannot fail
	return p
}

// Blocks returns the files that the ranks write for step 7. Stale makes the ghost sites that are copies
// of other sites wrong, as in a code that dumps before its exchange.
func (m Rule) Blocks(payload []byte, prefix func(rank int) []byte, stale bool) map[string][]byte {
	return m.files(func(rank int, coords []int) []byte {
		return slices.Concat(prefix(rank), m.frame(m.body(payload, coords, stale)))
	})
}

func (m Rule) files(block func(rank int, coords []int) []byte) map[string][]byte {
	files := map[string][]byte{}
	for rank, coords := range places(m.Grid(), m.CRanks) {
		number := func(n int) string { return fmt.Sprintf("%0*d", m.Digits, n+m.FirstRank) }
		name := strings.NewReplacer("{step}", "7", "{rank}", number(rank)).Replace(m.Naming)
		for d, c := range coords[:min(4, len(coords))] {
			name = strings.ReplaceAll(name, "{"+"ijkl"[d:d+1]+"}", number(c))
		}
		files[name] = slices.Concat(files[name], block(rank, coords))
	}
	return files
}

func (m Rule) body(payload []byte, coords []int, stale bool) (body []byte) {
	stored, local, start := m.stored(), make([]int, len(coords)), make([]int, len(coords))
	for d, c := range coords {
		local[d], start[d] = m.Halo[d]+m.Cuts[d][c]+m.high(d), sum(m.Cuts[d][:c])
	}
	for _, place := range places(local, m.COrder) {
		index, copied := 0, false
		for i := range place {
			d := len(place) - 1 - i // slowest first
			if m.COrder {
				d = i
			}
			x := start[d] + place[d] - m.Halo[d]
			ghost, outside := place[d] < m.Halo[d] || place[d] >= local[d]-m.high(d), x < 0 || x >= m.Global[d]
			if m.Keep[d] {
				x, ghost = x+m.Halo[d], ghost && (!outside || x < 0 && coords[d] > 0 || x > 0 && coords[d] < len(m.Cuts[d])-1)
			}
			index, copied = index*stored[d]+(x+4*stored[d])%stored[d], copied || ghost
		}
		site := slices.Clone(payload[index*m.Element:][:m.Element])
		for word := range slices.Chunk(site, max(m.Swap, 1)) {
			slices.Reverse(word)
		}
		if stale && copied {
			site[0]++
		}
		body = append(body, site...)
	}
	return body
}

func (m Rule) frame(body []byte) (framed []byte) {
	if m.Records == 0 {
		return body
	}
	marker := func(length int, negative bool) []byte {
		if negative {
			length = -length
		}
		if m.BigMarkers {
			return binary.BigEndian.AppendUint32(nil, uint32(length))
		}
		return binary.LittleEndian.AppendUint32(nil, uint32(length))
	}
	for record := range slices.Chunk(body, len(body)/m.Records) {
		parts := slices.Collect(slices.Chunk(record, m.Subrecord))
		for i, part := range parts {
			framed = append(framed, slices.Concat(marker(len(part), i < len(parts)-1), part, marker(len(part), i > 0))...)
		}
	}
	return framed
}

// SciDAC returns the checksum pair, from its definition.
func SciDAC(payload []byte, element int) (sum description.Checksum) {
	for g := range len(payload) / element {
		crc := crc32.ChecksumIEEE(payload[g*element:][:element])
		sum.A ^= bits.RotateLeft32(crc, g%29)
		sum.B ^= bits.RotateLeft32(crc, g%31)
	}
	return sum
}
