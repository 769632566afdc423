package report

import (
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/size"
)

// crossing estimates what a call spends in the kernel on its way to the daemon
// and back, which no counter of the daemon can see.
const crossing = 15 * time.Microsecond

// stages says where the time went. Calls overlap, so the stages can add up to
// more than the time on the clock.
func stages(c counters.Counters) string {
	// What is left of a write call is the handling of its request and the local copy.
	fuse := max(0, c.Busy-c.Exchange-c.MemoryWait) + time.Duration(c.WritesIn+c.Reads)*crossing
	return fmt.Sprintf("FUSE about %s, exchange %s, waiting for memory %s, backing %s",
		seconds(fuse), seconds(c.Exchange), seconds(c.MemoryWait), seconds(c.Backing))
}

func seconds(d time.Duration) string { return fmt.Sprintf("%.3f s", d.Seconds()) }

// calls gives a count and the mean size: "32,768 writes of 4.5 KiB".
func calls(noun string, count, bytes int64) string {
	switch count {
	case 0:
		return "no " + noun + "s"
	case 1:
		return "1 " + noun + " of " + size.Format(bytes)
	}
	return fmt.Sprintf("%s %ss of %s", humanize.Comma(count), noun, size.Format(bytes/count))
}

func writes(c counters.Counters) string {
	return calls("write", c.WritesIn, c.BytesIn) + " in, " + calls("write", c.WritesOut, c.BytesOut) + " out"
}

func reads(c counters.Counters) string {
	if c.Reads == 0 {
		return "none"
	}
	return calls("read", c.Reads, c.BytesRead) + " from " + calls("load", c.Loads, c.BytesLoaded)
}

// rate is in decimal MB/s, as I/O benchmarks give it.
func rate(bytes int64, d time.Duration) string {
	if d <= 0 {
		return "- MB/s"
	}
	return fmt.Sprintf("%.1f MB/s", float64(bytes)/1e6/d.Seconds())
}

// NodeList writes ascending numbers as "node 3" or "nodes 1-4, 7".
func NodeList(nodes []int) string {
	var spans []string
	for i := 0; i < len(nodes); i++ {
		first := i
		for i+1 < len(nodes) && nodes[i+1] == nodes[i]+1 {
			i++
		}
		if span := fmt.Sprint(nodes[first]); first == i {
			spans = append(spans, span)
		} else {
			spans = append(spans, fmt.Sprintf("%s-%d", span, nodes[i]))
		}
	}
	if len(nodes) == 1 {
		return "node " + spans[0]
	}
	return "nodes " + strings.Join(spans, ", ")
}
