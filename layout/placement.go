package layout

import (
	"fmt"
	"math"
)

// The bounds on the size of an extent.
const (
	MinExtent = 4 << 10
	MaxExtent = 1 << 30
)

const (
	// MaxStripes is the most stripes that lexfs asks for unless told to. Every stat and unlink of a
	// file visits all its objects.
	MaxStripes = 512
	// maxRounded is Lustre's largest request. A longer extent would only cost memory.
	maxRounded = 64 << 20
	// headExtents is how much of a file's start may go to one node, if it has components of its own.
	headExtents = 4
)

// Component is one range of a file that Lustre stripes in one way.
type Component struct {
	Start, End int64 // End is math.MaxInt64 for "to the end of the file"
	StripeSize int64
	Count      int // 0 if the objects are not known, or the data is on the metadata server
}

// Placement is the pure function from extent to owner. It is plain data, so that a file's home can fix
// it and send it to the other nodes.
type Placement struct {
	Extent     int64 // bytes in each extent
	Nodes      int
	First      int // the owner of extent 0, so that a small file stays on the node that made it
	Components []Component
	Rows       *Rows // if set, an extent goes to a node that writes to it
}

// Striped returns the default placement for a file with the given Lustre layout, if any. Its extent is
// rounded up to whole stripes of the last component, but Owner and Direct are right for any extent.
func Striped(extent int64, nodes, first int, components []Component) Placement {
	if n := len(components); n > 0 && components[n-1].StripeSize > 0 {
		stripe := components[n-1].StripeSize
		if rounded := (extent + stripe - 1) / stripe * stripe; rounded <= max(maxRounded, min(2*extent, MaxExtent)) {
			extent = rounded
		}
	}
	return Placement{Extent: extent, Nodes: nodes, First: first, Components: components}
}

// Owner returns the node that holds an extent.
func (p Placement) Owner(extent int64) int {
	if p.Rows != nil {
		if node, ok := p.Rows.owner(extent, p.Extent, p.Nodes); ok {
			return node
		}
	}
	if group, ok := p.group(extent); ok {
		extent = group
	}
	return int((extent + int64(p.First)) % int64(p.Nodes))
}

// Direct reports whether the extent's owner shares a stripe object, and so must flush with O_DIRECT.
func (p Placement) Direct(extent int64) bool {
	if len(p.Components) == 0 || p.Nodes == 1 {
		return false
	}
	_, ok := p.group(extent)
	return !ok || p.Rows != nil
}

// group numbers the set of stripe objects that holds an extent, such that extents in different sets share
// no object. It fails where a component has too few sets to keep every node an owner, or has none.
func (p Placement) group(extent int64) (int64, bool) {
	off := extent * p.Extent
	for _, c := range p.Components {
		// A component with an object for each stripe in its range has none that two extents share.
		if c.Start <= off && off < c.End && c.Start%p.Extent == 0 && c.End%p.Extent == 0 &&
			c.StripeSize > 0 && p.Extent%c.StripeSize == 0 && (c.End-c.Start)/c.StripeSize <= int64(c.Count) {
			return extent, true
		}
	}
	for _, c := range p.Components {
		if off < c.End && c.End <= headExtents*p.Extent && c.End%p.Extent == 0 {
			return 0, true
		}
	}
	for _, c := range p.Components {
		if off >= c.End {
			continue
		}
		aligned := c.Start%p.Extent == 0 && (c.End%p.Extent == 0 || c.End == math.MaxInt64)
		unit := max(p.Extent, c.StripeSize)
		if !aligned || c.StripeSize <= 0 || unit%c.StripeSize != 0 || unit%p.Extent != 0 {
			break
		}
		objects, each := int64(c.Count), unit/c.StripeSize
		if objects%each != 0 || objects/each < int64(p.Nodes) {
			break
		}
		return off / unit % (objects / each), true
	}
	return 0, false
}

// Check refuses a placement that Owner could not work with.
func (p Placement) Check() error {
	if p.Extent < MinExtent || p.Extent > MaxExtent || p.First < 0 || p.First >= p.Nodes {
		return fmt.Errorf("malformed placement: extents of %d bytes from node %d of %d", p.Extent, p.First, p.Nodes)
	}
	if p.Rows != nil {
		if err := p.Rows.check(); err != nil {
			return fmt.Errorf("malformed placement by rows: %w", err)
		}
	}
	return nil
}
