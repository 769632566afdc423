package checkpoint

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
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

// BenchmarkPartsAgainstPlain has four ranks on two nodes write and read 128 MiB through their mounts, under
// $TMPDIR, in turns as one plain array and as four records and a time. A ratio of 1 means that parts cost nothing.
func BenchmarkPartsAgainstPlain(b *testing.B) {
	const ranks, fields = 4, 4
	planes := 32
	if testing.Short() {
		planes = 2
	}
	field := planes * 256 << 10
	text := rule("plain.{rank}", "plain.all", fmt.Sprint("512.256.", fields*planes), "2.2.1", 8) +
		"[[array]]\nblocks = 'parts.{rank}'\nfile = 'parts.all'\ngrid = '2.2.1'\ndtype = 'f8'\norder = 'fortran'\nrank_order = 'fortran'\n" +
		"part = [" + strings.Repeat(fmt.Sprintf("{global = '512.256.%d', record = true}, ", planes), fields) + "{name = 'time', record = true}]\n"
	record := func(data []byte) []byte {
		marker := binary.LittleEndian.AppendUint32(nil, uint32(len(data)))
		return slices.Concat(marker, data, marker)
	}
	data := model.Noise(1, field)
	blocks := map[string][]byte{"plain": bytes.Repeat(data, fields), "parts": append(bytes.Repeat(record(data), fields), record(data[:8])...)}
	job := jobtest.Start(b, jobtest.Options{Nodes: 2, Flags: []string{"--memory", "1GiB", "--rules", rulesFile(b, text)}})
	var got [ranks][]byte
	for rank := range got {
		got[rank] = bytes.Clone(blocks["parts"])
	}
	seconds := map[string][]float64{}
	timed := func(name, way string, do func(rank int, path string) error) {
		var all errgroup.Group
		start := time.Now()
		for rank := range ranks {
			all.Go(func() error { return do(rank, job.Path(rank/2, fmt.Sprint(name, ".", rank))) })
		}
		must(b, all.Wait())
		seconds[name+way] = append(seconds[name+way], time.Since(start).Seconds())
	}
	for names := []string{"plain", "parts"}; b.Loop(); slices.Reverse(names) {
		for _, name := range names {
			want := blocks[name]
			timed(name, "write", func(_ int, path string) error { return os.WriteFile(path, want, 0o644) })
			timed(name, "read", func(rank int, path string) error {
				f, err := os.Open(path)
				if err == nil {
					defer f.Close()
					_, err = io.ReadFull(f, got[rank][:len(want)])
				}
				return err
			})
			for rank := range got {
				if !bytes.Equal(got[rank][:len(want)], want) {
					b.Fatalf("rank %d read other bytes than it wrote", rank)
				}
			}
		}
	}
	median := func(name string) float64 { return slices.Sorted(slices.Values(seconds[name]))[len(seconds[name])/2] }
	for _, way := range []string{"write", "read"} {
		b.ReportMetric(float64(ranks*fields*field)/1e6/median("plain"+way), "plain-"+way+"-MB/s")
		b.ReportMetric(median("plain"+way)/median("parts"+way), way+"-parts/plain")
	}
}
