package checkpoint

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/lexfs/lexfs/internal/jobtest"
	"github.com/lexfs/lexfs/internal/report"
)

// The Grid report's case, scaled down: 8 ranks to a node and 16 to a row, so a row is two nodes.
func TestRowsSendNothingOutsideARow(t *testing.T) {
	const ranks, ranksPerNode, element, extent = 64, 8, 576, 64 << 10
	const plane = 8 * 8 * element
	rules := rule("even.{rank}", "even.lat", "8.8.32.8", "4.4.2.2", element) + rule("odd.{rank}", "odd.lat", "8.8.26.8", "4.4.2.2", element)
	job := jobtest.Start(t, jobtest.Options{
		Nodes: ranks / ranksPerNode, Flags: []string{"--placement", "rows", "--extent", "64KiB", "--rules", rulesFile(t, rules)},
	})
	var before int64
	for _, c := range []struct {
		name   string
		planes int64 // in a row's contiguous piece
	}{{"even", 16}, {"odd", 13}} {
		size := c.planes * plane * 2 * 8
		var writers errgroup.Group
		for rank := range ranks {
			writers.Go(func() error {
				return os.WriteFile(job.Path(rank/ranksPerNode, fmt.Sprint(c.name, ".", rank)), make([]byte, size/ranks), 0o644)
			})
		}
		must(t, writers.Wait())
		shell(t, nil, "lexfs", "check", filepath.Join(job.Backing, c.name+".lat"))

		var straddling int64 // the most that can go to the wrong side of each boundary between rows
		for boundary := c.planes * plane; boundary < size; boundary += c.planes * plane {
			if into := boundary % extent; into != 0 {
				straddling += max(into, extent-into)
			}
		}
		var status report.Job
		must(t, json.Unmarshal([]byte(shell(t, nil, "lexfs", "status", "--json", job.Mounts[0])), &status))
		var inside, outside int64
		for _, peer := range status.Peers {
			for to, bytes := range peer.Shuffle.SentTo {
				if to/2 == peer.Node/2 {
					inside += bytes
				} else {
					outside += bytes
				}
			}
		}
		if outside > straddling || inside-before < size/3 {
			t.Errorf("%s: of %d bytes, %d went within a row and %d outside, where straddling extents explain %d", c.name, size, inside-before, outside, straddling)
		}
		before = inside
	}
}
