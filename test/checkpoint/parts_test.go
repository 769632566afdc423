package checkpoint

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

// pieces cuts 0 to n anywhere, and shuffles the pieces.
func pieces(random *rand.Rand, n int) (all [][2]int) {
	cuts := []int{0, n, random.IntN(n + 1), random.IntN(n + 1), random.IntN(n + 1)}
	slices.Sort(cuts)
	for i := range cuts[1:] {
		all = append(all, [2]int{cuts[i], cuts[i+1]})
	}
	random.Shuffle(len(all), func(a, b int) { all[a], all[b] = all[b], all[a] })
	return all
}

// seed picks the random rules.
var seed, _ = strconv.Atoi(os.Getenv("LEXFS_TEST_SEED"))

func drawParts(count int) (all []model.Parts) {
	for i := range count {
		all = append(all, rapid.Custom(model.DrawParts).Example(seed*count+i))
	}
	return all
}

// casesFile puts many rules in one file, each for a directory of its own.
func casesFile(t *testing.T, all []model.Parts) string {
	var text string
	for i, m := range all {
		dir := fmt.Sprintf(`"case%d/`, i)
		text += strings.NewReplacer(`blocks = "`, `blocks = `+dir, `file = "`, `file = `+dir).Replace(m.Text())
	}
	return rulesFile(t, text)
}

func TestPartsThroughAMountAgreeWithTheModel(t *testing.T) {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	written := drawParts(24)
	again := slices.Clone(written)
	for i := 0; i < len(again); i += 2 {
		again[i] = rapid.Custom(again[i].Divide).Example(seed*len(again) + i)
	}
	backing := t.TempDir()
	each := func(all []model.Parts, stale bool, flags []string, do func(t *testing.T, path string, block []byte)) {
		job := jobtest.Start(t, jobtest.Options{Nodes: 2, Backing: []string{backing}, Flags: append(flags, "--extent", "4096", "--rules", casesFile(t, all))})
		defer job.Stop()
		for i, m := range all {
			t.Run(fmt.Sprint("case", i), func(t *testing.T) {
				t.Log(m.Text())
				// Only the cases that keep their grid can have private bytes that differ.
				blocks := m.Blocks(m.Payloads(uint64(i)), func(rank int) uint64 { return uint64(rank * (i % 2)) }, stale)
				names := slices.Sorted(maps.Keys(blocks))
				for _, n := range random.Perm(len(names)) {
					path := job.Path(random.IntN(2), fmt.Sprint("case", i, "/", names[n]))
					must(t, os.MkdirAll(filepath.Dir(path), 0o755))
					do(t, path, blocks[names[n]])
				}
			})
		}
	}

	each(written, true, nil, func(t *testing.T, path string, block []byte) {
		f, err := os.Create(path)
		must(t, err)
		defer f.Close()
		for _, p := range pieces(random, len(block))[:2] {
			_, err := f.WriteAt(bytes.Repeat([]byte{0xEE}, min(p[1]-p[0], 400)), int64(p[0]))
			must(t, err)
		}
		for _, p := range pieces(random, len(block)) {
			_, err := f.WriteAt(block[p[0]:p[1]], int64(p[0]))
			must(t, err)
		}
		must(t, f.Close())
	})
	for i, m := range written {
		file, payloads := filepath.Join(backing, fmt.Sprint("case", i), "g/7.lat"), m.Payloads(uint64(i))
		if !bytes.Equal(read(t, file), slices.Concat(make([]byte, m.Offset), slices.Concat(payloads...))) {
			t.Errorf("%s is not the model's file, for\n%s", file, m.Text())
		}
		var d struct {
			Parts []struct{ Scidac description.Checksum }
		}
		must(t, json.Unmarshal(read(t, file+".json"), &d))
		for j, p := range m.List {
			if p.Stored() {
				if want := model.SciDAC(payloads[j], p.Element); d.Parts[0].Scidac != want {
					t.Errorf("%s: the checksum of part %d is %v, want %v", file, j, d.Parts[0].Scidac, want)
				}
				d.Parts = d.Parts[1:]
			}
		}
	}
	each(again, false, []string{"--placement", "rows"}, func(t *testing.T, path string, block []byte) {
		if !bytes.Equal(read(t, path), block) {
			t.Fatalf("%s is not the model's block", path)
		}
	})
}

const sharedAndValues = `[[array]]
blocks = "b.{rank}"
file = "all"
grid = [3]
order = "c"
rank_order = "c"
part = [{name = "who", value = "rank", dtype = "u1"}, {name = "u", global = [3], dtype = "S2"}, {name = "time", dtype = "S2"}]
`

func TestADumpThatContradictsItselfOrTheRuleReplacesNothing(t *testing.T) {
	for cause, last := range map[string]string{`ranks 0 and 2 disagree on part "time"`: "\x02CCt3", `part "who" contradicts the rule`: "\x01CCt2"} {
		job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: []string{"--rules", rulesFile(t, sharedAndValues)}})
		var err error
		for i, block := range []string{"\x00aat1", "\x01bbt1", "\x02cct1", "\x00AAt2", "\x01BBt2", last} {
			must(t, err)
			err = os.WriteFile(job.Path(i%2, fmt.Sprint("b.", i%3)), []byte(block), 0o644)
		}
		results := job.End()
		if said := strings.ReplaceAll(results[0].Stderr+results[1].Stderr, `\"`, `"`); err == nil || results[0].Code != 1 || !strings.Contains(said, cause) {
			t.Errorf("want %s; the last close gave %v, and the job %+v", cause, err, results)
		}
		if got := string(read(t, job.Backing, "all")); got != "aabbcct1" {
			t.Errorf("the checkpoint is %q", got)
		}
	}
}

func TestARankReadsBackItsOwnCopyBeforeTheOthersHaveWritten(t *testing.T) {
	job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: []string{"--rules", rulesFile(t, sharedAndValues)}})
	write(t, job.Path(0, "b.2"), "\x02cct1")
	if got := string(read(t, job.Path(1, "b.2"))); got != "\x02cct1" {
		t.Errorf("the block is %q", got)
	}
	write(t, job.Path(0, "b.0"), "\x00aat1")
	write(t, job.Path(1, "b.1"), "\x01bbt1")
}
