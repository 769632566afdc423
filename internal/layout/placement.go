package layout

import "fmt"

// The bounds on the size of an extent.
const (
	MinExtent = 4 << 10
	MaxExtent = 1 << 30
)

// Component is one range of a file that Lustre stripes in one way.
type Component struct {
	Start, End int64 // End is math.MaxInt64 for "to the end of the file"
	StripeSize int64
	Count      int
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

// Striped returns the default placement for a file with the given Lustre layout, if any.
func Striped(extent int64, nodes, first int, components []Component) Placement {
	return Placement{Extent: extent, Nodes: nodes, First: first, Components: components}
}

// Owner returns the node that holds an extent.
func (p Placement) Owner(extent int64) int {
	if p.Rows != nil {
		if node, ok := p.Rows.owner(extent, p.Extent, p.Nodes); ok {
			return node
		}
	}
	return int((extent + int64(p.First)) % int64(p.Nodes))
}

// Direct reports whether the extent's owner shares a stripe object, and so must flush with O_DIRECT.
func (p Placement) Direct(int64) bool { return len(p.Components) > 0 }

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
