package compare

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

const (
	// Two numbers that differ often share a byte or two, so differences this near make one range.
	nearby = 8
	// mostRanges is more than anyone would leave out one by one.
	mostRanges = 32
)

// Range is some bytes of a file.
type Range struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
}

func (r Range) end() int64 { return r.Offset + r.Length }

// Difference is how a file departs from the reference run's. A file's ghost sites have one of their own.
type Difference struct {
	Path   string `json:"path"`
	Detail string `json:"detail"`
	// Range encloses the bytes that differ. Its length is 0 if it is not a matter of bytes.
	Range
	Ranges []Range `json:"ranges,omitempty"` // each place that differs, or none if there are too many
	Ghosts bool    `json:"ghosts,omitempty"`
}

// add takes in a range that begins no earlier than those before it.
func (d *Difference) add(r Range) {
	switch last := len(d.Ranges) - 1; {
	case d.Length == 0:
		d.Range, d.Ranges = r, []Range{r}
	case last >= 0 && r.Offset-d.end() < nearby:
		d.Ranges[last].Length = max(d.end(), r.end()) - d.Ranges[last].Offset
	case last >= 0 && len(d.Ranges) < mostRanges:
		d.Ranges = append(d.Ranges, r)
	default:
		d.Ranges = nil
	}
	d.Length = max(d.end(), r.end()) - d.Offset
}

func (d Difference) described() Difference {
	places := fmt.Sprintf("in more than %d places from offset %d to %d", mostRanges, d.Offset, d.end()-1)
	if len(d.Ranges) > 0 {
		const shown = 4
		var list []string
		for _, r := range d.Ranges[:min(len(d.Ranges), shown)] {
			list = append(list, fmt.Sprintf("%d+%d", r.Offset, r.Length))
		}
		if places = "at " + strings.Join(list, ", "); len(d.Ranges) > shown {
			places += fmt.Sprintf(" and %d more, up to offset %d", len(d.Ranges)-shown, d.end()-1)
		}
	}
	if d.Detail = "bytes differ " + places; d.Ghosts {
		d.Detail = "ghost sites differ " + places
	}
	return d
}

// Join is the difference that covers two of the same file.
func (d Difference) Join(e Difference) Difference {
	switch {
	case d.Length == 0:
		return d
	case e.Length == 0:
		return e
	}
	both, ranges := Difference{Path: d.Path, Ghosts: d.Ghosts}, slices.Concat(d.Ranges, e.Ranges)
	tooMany := d.Ranges == nil || e.Ranges == nil
	if tooMany {
		ranges = []Range{d.Range, e.Range}
	}
	slices.SortFunc(ranges, func(a, b Range) int { return cmp.Compare(a.Offset, b.Offset) })
	for _, r := range ranges {
		both.add(r)
	}
	if tooMany {
		both.Ranges = nil
	}
	return both.described()
}
