package lustre

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/size"
	"github.com/lexfs/lexfs/layout"
)

// Striping says how a job lays out its new files. The zero value leaves them to their directories.
type Striping struct {
	Nodes  int
	Extent int64

	// The user's flags. Count, Size and Pool override even a directory's own striping.
	Count int
	Size  int64
	Pool  string
	Keep  bool

	Log zerolog.Logger
}

var poolName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,15}$`)

// Check refuses flags that Lustre would.
func (s Striping) Check() error {
	switch {
	case s.Keep && s.chosen():
		return errors.New("--keep-striping cannot be combined with --stripe-count, --stripe-size or --stripe-pool")
	case s.Count < -1 || s.Count > maxCount:
		return fmt.Errorf("--stripe-count is %d: give 1 to %d, or -1 for every OST", s.Count, maxCount)
	case s.Size < 0 || s.Size%granule != 0 || s.Size > layout.MaxExtent:
		return fmt.Errorf("--stripe-size is %d bytes: give a multiple of 64KiB, up to %s, such as 4M", s.Size, size.Format(layout.MaxExtent))
	case s.Pool != "" && !poolName.MatchString(s.Pool):
		return fmt.Errorf("--stripe-pool is %q: give up to %d letters, digits, '_' or '-', without the filesystem's name", s.Pool, maxPoolName)
	}
	return nil
}

func (s Striping) chosen() bool { return s.Count != 0 || s.Size != 0 || s.Pool != "" }

// keepsAll reports whether new files get their directory's layout, whatever that is.
func (s Striping) keepsAll() bool { return s.Keep || s.Nodes < 2 && !s.chosen() }

// whyKeep gives the reason to leave a directory's new files alone, or "". root is the filesystem's default.
func (s Striping) whyKeep(dir lov, root *lov) string {
	switch {
	case s.Keep:
		return "--keep-striping is set"
	case s.chosen():
		return ""
	case s.Nodes < 2:
		return "the job has one node"
	case dir.mirrors > 1:
		return "it is mirrored"
	case root == nil:
		return "the filesystem's own default cannot be read, so it may be yours"
	case !dir.equal(*root):
		return "it has been striped by hand"
	}
	return ""
}

// request returns the layout for a new file. Lustre makes a component's objects only when a write reaches it,
// and every stat, sync and unlink visits them all. So the file starts as the directory's would, on the MDT or
// on one object, and widens as it grows. The wide components are overstriped so that their count is granted as
// asked, whatever the number of OSTs.
func (s Striping) request(dir lov) (components []component) {
	stripe := cmp.Or(s.Size, roundUp(max(s.Extent, 1), granule))
	extent := roundUp(max(s.Extent, 1), stripe)
	var start int64
	var firstPool, lastPool string
	if rest := onOSTs(dir.components); len(rest) > 0 {
		firstPool, lastPool = rest[0].pool, rest[len(rest)-1].pool
		if start = rest[0].start; start > 0 {
			components = append(components, component{end: start, size: start, onMDT: true})
		}
	}
	add := func(end int64, count int, pool string) {
		if end > start {
			components = append(components, component{start: start, end: end, size: stripe, count: count,
				pool: cmp.Or(s.Pool, pool), overstriped: count > 1 && count != allOSTs})
		}
		start = end
	}
	add(roundUp(max(start, 1), extent), 1, firstPool)
	widest := min(max(s.Nodes, 1)*int(extent/stripe), layout.MaxStripes)
	switch {
	case s.Count < 0:
		widest = allOSTs
	case s.Count > 0:
		widest = s.Count
	default:
		// Each of these has an object for every stripe in its range, so no two nodes share one.
		for count := int((growth - 1) * start / stripe); count*nearlyWidest < widest; count *= growth {
			add(growth*start, count, lastPool)
		}
	}
	add(endOfFile, widest, lastPool)
	return components
}

const (
	growth       = 4 // how many times further into the file each component ends than it starts
	nearlyWidest = 3 // a component is not worth having if the last is at most this many times as wide
)

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// geometry keeps what placement needs. A count that the server may yet cut is given as unknown, because
// owners chosen for the wrong count would all take turns. osts is 0 if that too is unknown.
func (l lov) geometry(osts int) []layout.Component {
	var out []layout.Component
	for _, c := range l.components {
		g := layout.Component{Start: c.start, End: c.end, StripeSize: c.size}
		switch {
		case c.onMDT:
			g.StripeSize = 0
		case c.count > maxCount:
		case c.instantiated || c.overstriped || c.count == 1:
			g.Count = c.count
		case c.pool == "":
			g.Count = min(c.count, osts)
		}
		out = append(out, g)
	}
	return out
}
