package model

import (
	"fmt"
	"slices"
	"strings"

	"pgregory.net/rapid"
)

// Parts is a rule with a list of parts. Each stored part is worked out as a Rule of its own.
type Parts struct {
	// Rule gives the grid, which is the number of its Cuts, and the orders, markers, offset and names.
	Rule
	List []Part
}

// A Part is stored if it has neither Value nor Private.
type Part struct {
	Rule
	Type    string // as the rule spells it
	Axes    []int
	Record  bool
	Value   string
	Of      int
	Private int
}

// Stored reports whether the global file holds the part.
func (p Part) Stored() bool { return p.Value == "" && p.Private == 0 }

// DrawParts returns a small rule with up to seven parts of every kind.
func DrawParts(t *rapid.T) Parts {
	m := Parts{Rule: Rule{
		COrder: rapid.Bool().Draw(t, "c order"), Offset: rapid.SampledFrom([]int{0, 0, 13}).Draw(t, "offset"), Records: 1,
		Subrecord: rapid.SampledFrom([]int{1 << 30, 1 << 30, 7, 64}).Draw(t, "subrecord"), BigMarkers: rapid.Bool().Draw(t, "big markers"),
		// No dimension of the grid gets more blocks than this, nor any part fewer sites.
		Global: slices.Repeat([]int{3}, rapid.IntRange(1, 3).Draw(t, "grid dimensions")),
	}}
	m.List = []Part{m.drawStored(t, 1)}
	for range rapid.IntRange(0, 6).Draw(t, "parts") {
		var p Part
		switch rapid.IntRange(0, 3).Draw(t, "kind") {
		case 0:
			p.Private = rapid.IntRange(1, 9).Draw(t, "private")
		case 1:
			p.Value = rapid.SampledFrom([]string{"local", "start", "coords", "grid", "rank", "ranks"}).Draw(t, "value")
			p.Type = rapid.SampledFrom([]string{"<i4", ">i4", "<i8", ">u2"}).Draw(t, "integer")
		default:
			p = m.drawStored(t, 0)
		}
		m.List = append(m.List, p)
	}
	m.List = rapid.Permutation(m.List).Draw(t, "order")
	for i := range m.List {
		m.List[i].Record = rapid.Bool().Draw(t, "record")
		m.List[i].Of = slices.IndexFunc(m.List, func(p Part) bool { return len(p.Global) > 0 })
	}
	return m.Divide(t)
}

func (m Parts) drawStored(t *rapid.T, fewest int) Part {
	p := Part{Type: rapid.SampledFrom([]string{"", "<f8", ">f4", "<i2"}).Draw(t, "dtype")}
	word := map[string]int{"": 2, "<f8": 8, ">f4": 4, "<i2": 2}[p.Type]
	p.COrder, p.Element, p.Swap = m.COrder, word*rapid.IntRange(1, 2).Draw(t, "words"), word*rapid.IntRange(0, 1).Draw(t, "swap")
	axes := rapid.Permutation(append(upTo(len(m.Global)), -1, -1)).Draw(t, "axes")
	p.Axes = axes[:rapid.IntRange(fewest, 3).Draw(t, "dimensions")]
	for range p.Axes {
		halo := rapid.SampledFrom([]int{0, 0, 1, 2})
		p.Global, p.Keep = append(p.Global, rapid.IntRange(3, 5).Draw(t, "sites")), append(p.Keep, rapid.Bool().Draw(t, "keep"))
		p.Halo, p.HighHalo = append(p.Halo, halo.Draw(t, "low halo")), append(p.HighHalo, halo.Draw(t, "high halo"))
	}
	return p
}

// Divide returns the same parts on a new grid.
func (m Parts) Divide(t *rapid.T) Parts {
	m.Rule, m.List = m.Rule.Divide(t), slices.Clone(m.List)
	for i := range m.List {
		p := &m.List[i]
		p.Cuts, p.Explicit = make([][]int, len(p.Axes)), make([]bool, len(p.Axes))
		for d, axis := range p.Axes {
			blocks := 1
			if axis >= 0 {
				blocks = m.Grid()[axis]
			}
			p.cut(t, d, blocks)
		}
	}
	return m
}

// Text returns the rules file. The final name is g/{step}.lat, and part i is called p and its number.
func (m Parts) Text() string {
	var parts []string
	for i, p := range m.List {
		keys := fmt.Sprintf(`name = "p%d", record = %t`, i, p.Record)
		if p.Type != "" {
			keys += fmt.Sprintf(", dtype = %q", p.Type)
		}
		switch {
		case p.Private > 0:
			keys += fmt.Sprint(", private = ", p.Private)
		case p.Value != "":
			keys += fmt.Sprintf(`, value = %q, of = "p%d"`, p.Value, p.Of)
		default:
			keys += fmt.Sprintf(", axes = %s, %s", list(p.Axes), strings.Join(p.arrayKeys(), ", "))
		}
		parts = append(parts, "  {"+keys+"},\n")
	}
	return m.ruleKeys() + "part = [\n" + strings.Join(parts, "") + "]\n"
}

// Payloads returns sites for each part, and nil for those that are not stored.
func (m Parts) Payloads(seed uint64) [][]byte {
	payloads := make([][]byte, len(m.List))
	for i, p := range m.List {
		if p.Stored() {
			payloads[i] = p.Payload(seed<<8 + uint64(i))
		}
	}
	return payloads
}

// Blocks is as for a Rule. Private gives a seed for each rank's own bytes.
func (m Parts) Blocks(payloads [][]byte, private func(rank int) uint64, stale bool) map[string][]byte {
	return m.files(func(rank int, coords []int) (block []byte) {
		var record []byte
		inRecord := false
		for i, p := range m.List {
			if p.Record {
				if inRecord {
					record = m.frame(record)
				}
				block, record, inRecord = append(block, record...), nil, true
			}
			switch {
			case p.Private > 0:
				record = append(record, Noise(private(rank)<<8+uint64(i), p.Private)...)
			case p.Value != "":
				record = append(record, m.value(p, rank, coords)...)
			default:
				record = append(record, p.body(payloads[i], p.place(coords), stale)...)
			}
		}
		if inRecord {
			record = m.frame(record)
		}
		return append(block, record...)
	})
}

func (p Part) place(coords []int) []int {
	place := make([]int, len(p.Axes))
	for d, axis := range p.Axes {
		if axis >= 0 {
			place[d] = coords[axis]
		}
	}
	return place
}

func (m Parts) value(p Part, rank int, coords []int) (all []byte) {
	integers := map[string][]int{"grid": m.Grid(), "rank": {rank + m.FirstRank}, "ranks": {len(places(m.Grid(), false))}}
	for _, c := range coords {
		integers["coords"] = append(integers["coords"], c+m.FirstRank)
	}
	of := m.List[p.Of]
	for d, c := range of.place(coords) {
		integers["local"], integers["start"] = append(integers["local"], of.Cuts[d][c]), append(integers["start"], sum(of.Cuts[d][:c]))
	}
	for _, n := range integers[p.Value] {
		word := make([]byte, p.Type[2]-'0')
		if word[0] = byte(n); p.Type[0] == '>' {
			slices.Reverse(word)
		}
		all = append(all, word...)
	}
	return all
}
