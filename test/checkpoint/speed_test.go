package checkpoint

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// BenchmarkAgainstCoreutils times whole commands on 576 MiB in the page cache, under $TMPDIR. A ratio
// above 1 means that lexfs is the faster. Join and split sync their output and cp does not, so cp is
// timed both ways.
func BenchmarkAgainstCoreutils(b *testing.B) {
	for _, c := range []struct {
		name, global, grid string
		element            int
	}{{"lattice", "32.32.32.32", "4.4.2.2", 576}, {"doubles", "512.384.384", "4.4.4", 8}} {
		b.Run(c.name, func(b *testing.B) {
			const ranks, size = 64, 576 << 20
			blocks, out := b.TempDir(), filepath.Join(b.TempDir(), "out")
			rules := rulesFile(b, rule("b.{rank}", "g", c.global, c.grid, c.element))
			block, random := make([]byte, size/ranks), rand.NewChaCha8([32]byte{})
			for rank := range ranks {
				_, _ = random.Read(block) // it cannot fail
				must(b, os.WriteFile(fmt.Sprint(blocks, "/b.", rank), block, 0o644))
			}
			shell(b, nil, "lexfs", "version") // builds it
			spent := map[string]float64{}
			timed := func(name string, command ...string) {
				start := time.Now()
				shell(b, nil, command...)
				spent[name] += time.Since(start).Seconds()
			}
			afresh := func() {
				must(b, os.RemoveAll(out))
				unix.Sync()
			}
			for b.Loop() {
				afresh()
				timed("cp", "cp", "-r", "--reflink=never", blocks, out)
				timed("sync", "sync", "-f", out)
				afresh()
				timed("join", "lexfs", "convert", "join", blocks, out, "--rules", rules)
				timed("cksum", "cksum", out+"/g")
				timed("check", "lexfs", "check", out+"/g")
				timed("split", "lexfs", "convert", "split", out, out+"/again", "--rules", rules)
			}
			for _, name := range []string{"cp", "join", "split", "cksum", "check"} {
				b.ReportMetric(float64(b.N)*size/1e6/spent[name], name+"-MB/s")
			}
			b.ReportMetric(spent["cp"]/spent["join"], "join/cp")
			b.ReportMetric((spent["cp"]+spent["sync"])/spent["join"], "join/cp+sync")
			b.ReportMetric(spent["cksum"]/spent["check"], "check/cksum")
		})
	}
}
