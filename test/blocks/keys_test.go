package blocks

import (
	"bytes"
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

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

// pieces cuts 0 to n anywhere, and shuffles the pieces.
func pieces(random *rand.Rand, n int) (all [][2]int) {
	cuts := []int{0, n}
	for range random.IntN(6) {
		cuts = append(cuts, random.IntN(n+1))
	}
	slices.Sort(cuts)
	for i := range cuts[1:] {
		all = append(all, [2]int{cuts[i], cuts[i+1]})
	}
	random.Shuffle(len(all), func(a, b int) { all[a], all[b] = all[b], all[a] })
	return all
}

// Many random rules share one job, each in a directory of its own. LEXFS_TEST_SEED picks other rules.
func TestEveryKeyAgreesWithTheModel(t *testing.T) {
	const count = 40
	seed, _ := strconv.Atoi(os.Getenv("LEXFS_TEST_SEED"))
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	var written, read []model.Rule
	for i := range count {
		w := rapid.Custom(model.Draw).Example(seed*count + i)
		r := rapid.Custom(w.Divide).Example(seed*count + i)
		w.Digits = 3 * (i % 2)
		written, read = append(written, w), append(read, r)
	}
	rules := func(all []model.Rule) (text string) {
		for i, m := range all {
			dir := fmt.Sprintf(`"case%d/`, i)
			text += strings.NewReplacer(`blocks = "`, `blocks = `+dir, `file = "`, `file = `+dir).Replace(m.Text())
		}
		return text
	}
	each := func(all []model.Rule, stale bool, do func(t *testing.T, dir string, m model.Rule, payload []byte, blocks map[string][]byte)) {
		for i, m := range all {
			dir, payload := fmt.Sprint("case", i), m.Payload(uint64(i))
			t.Run(dir, func(t *testing.T) {
				t.Log(m.Text())
				do(t, dir, m, payload, m.Blocks(payload, func(int) []byte { return model.Noise(1, m.Prefix) }, stale))
			})
		}
	}

	j := startWith(t, rules(written), jobtest.Options{Nodes: 3, Flags: []string{"--extent", "4096"}})
	each(written, true, func(t *testing.T, dir string, m model.Rule, payload []byte, blocks map[string][]byte) {
		header := model.Noise(2, m.Offset)
		if m.Offset > 0 {
			must(t, os.MkdirAll(j.Path(0, dir+"/g"), 0o755))
			must(t, os.WriteFile(j.Path(0, dir+"/g/7.lat"), header, 0o644))
		}
		for _, name := range slices.Sorted(maps.Keys(blocks)) {
			path, data := j.Path(random.IntN(3), dir+"/"+name), blocks[name]
			must(t, os.MkdirAll(filepath.Dir(path), 0o755))
			f, err := os.Create(path)
			must(t, err)
			defer f.Close()
			scribbles := pieces(random, len(data))
			for _, p := range scribbles[:random.IntN(len(scribbles))] {
				_, err := f.WriteAt(bytes.Repeat([]byte{0xEE}, min(p[1]-p[0], 900)), int64(p[0]))
				must(t, err)
			}
			for _, p := range pieces(random, len(data)) {
				_, err := f.WriteAt(data[p[0]:p[1]], int64(p[0]))
				must(t, err)
			}
			must(t, f.Close())
		}
		wantFile(t, filepath.Join(j.Backing, dir, "g/7.lat"), header, payload, m.Element)
	})
	j.Stop()
	if strings.Contains(logs(j), secondPass) {
		t.Error("overwrites by one writer needed a second pass")
	}

	j = startWith(t, rules(read), jobtest.Options{Nodes: 2, Backing: []string{j.Backing}, Flags: []string{"--placement", "rows"}})
	each(read, false, func(t *testing.T, dir string, _ model.Rule, _ []byte, blocks map[string][]byte) {
		for _, name := range slices.Sorted(maps.Keys(blocks)) {
			path, want := j.Path(random.IntN(2), dir+"/"+name), blocks[name]
			must(t, os.MkdirAll(filepath.Dir(path), 0o755))
			wantSize(t, path, len(want))
			wantBytes(t, path, want)
			f, err := os.Open(path)
			must(t, err)
			defer f.Close()
			for _, p := range pieces(random, len(want)) {
				got := make([]byte, p[1]-p[0])
				if _, err := f.ReadAt(got, int64(p[0])); err != nil || !bytes.Equal(got, want[p[0]:p[1]]) {
					t.Fatalf("%s, bytes %v: wrong, with error %v", name, p, err)
				}
			}
		}
	})
}

func TestTheChecksumIsTheSameForEveryGrid(t *testing.T) {
	var rules string
	var all []model.Rule
	for i, grid := range [][]int{{1, 1, 1}, {4, 1, 1}, {2, 3, 1}, {1, 2, 5}} {
		m := model.Plain(576, []int{16, 12, 20}, grid...)
		m.Naming = fmt.Sprintf("b%d.{step}.{rank}", i)
		all, rules = append(all, m), rules+strings.Replace(m.Text(), `"g/`, fmt.Sprintf(`"g%d/`, i), 1)
	}
	j := startWith(t, rules, jobtest.Options{Nodes: 3, Flags: []string{"--extent", "256KiB", "--placement", "rows"}})
	payload := all[0].Payload(1)
	for i, m := range all {
		node := 0
		for name, data := range m.Blocks(payload, func(int) []byte { return nil }, false) {
			must(t, os.WriteFile(j.Path(node%3, name), data, 0o644))
			node++
		}
		wantFile(t, filepath.Join(j.Backing, fmt.Sprintf("g%d/7.lat", i)), nil, payload, 576)
	}
	j.Stop()
	if strings.Contains(logs(j), secondPass) {
		t.Error("a second pass was needed")
	}
}

func TestOverwritesThatTheRunningChecksumCannotFollow(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	data, junk := j.block(1, 0), j.block(2, 0)

	j.write("cut", 1, 1, 2, 3)
	f := j.open(j.path("cut", 0), os.O_CREATE|os.O_WRONLY)
	j.writeAt(f, slices.Concat(data[:101], junk[101:]), 0)
	must(t, f.Truncate(101))
	j.writeAt(f, data[101:], 101)
	must(t, f.Close())
	j.wantPublished("cut", 1)

	j.write("two", 1, 1, 2, 3)
	f, g := j.open(j.at(0, "b.two.0"), os.O_CREATE|os.O_WRONLY), j.open(j.at(1, "b.two.0"), os.O_WRONLY)
	j.writeAt(f, slices.Concat(data[:300], junk[300:500]), 0)
	j.writeAt(g, data[300:], 300)
	must(t, g.Close())
	wantAbsent(t, j.final("two"))
	must(t, f.Close())
	j.wantPublished("two", 1)
	j.Stop()
	j.wantLogged(secondPass)
}

// A small write waits in a batch, which must not reach the file after a later write by another descriptor.
func TestTheLaterOfTwoDescriptorsWins(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	for dump, nodes := range [][2]int{{0, 0}, {1, 1}, {0, 1}} {
		j.write("x", dump, 1, 2, 3)
		f, g := j.open(j.at(nodes[0], "b.x.0"), replace), j.open(j.at(nodes[1], "b.x.0"), os.O_WRONLY)
		j.writeAt(f, j.block(9, 0), 0)
		j.writeAt(g, j.block(dump, 0), 0)
		must(t, g.Close(), f.Close())
		j.wantPublished("x", dump)
	}
}

func TestABlockInMorePiecesThanOneMessageHolds(t *testing.T) {
	j := start(t, model.Plain(1, []int{18000}, 1), jobtest.Options{Nodes: 1})
	data := j.block(1, 0)
	f := j.open(j.path("1", 0), os.O_CREATE|os.O_RDWR)
	sparse := make([]byte, len(data)-1)
	for i := 0; i < len(data); i += 2 {
		j.writeAt(f, data[i:i+1], i)
		sparse[i] = data[i]
	}
	wantBytes(t, j.path("1", 0), sparse)
	j.writeAt(f, data, 0)
	must(t, f.Close())
	j.wantPublished("1", 1)
}

func TestTheHeaderIsCarriedOverOnlyWhenClosed(t *testing.T) {
	t.Parallel()
	rule := small()
	rule.Offset = 37
	j := start(t, rule, jobtest.Options{})
	header, payload := model.Noise(9, 37), rule.Payload(1)

	j.write("1", 1, 0, 1, 2, 3)
	j.wantPublished("1", 1)
	f := j.open(j.at(1, "1.lat"), os.O_WRONLY)
	j.writeAt(f, header, 0)
	must(t, f.Close())
	wantFile(t, j.final("1"), header, payload, 24)

	j.write("1", 2, 0, 1, 2, 3)
	wantFile(t, j.final("1"), header, rule.Payload(2), 24)

	f = j.open(j.at(1, "1.lat"), os.O_WRONLY)
	j.write("1", 3, 0, 1, 2)
	if os.WriteFile(j.path("1", 3), j.block(3, 3), 0o644) == nil {
		t.Error("the last close succeeded")
	}
	must(t, f.Close())
	j.wantFailure("1.lat is open for writing")
	wantFile(t, j.final("1"), header, rule.Payload(2), 24)
}

func TestARuleThatDisagreesIsRefused(t *testing.T) {
	rule := small()
	rule.Prefix = 8
	j := start(t, rule, jobtest.Options{Nodes: 1})
	j.write("1", 1, 0, 1, 2, 3)
	wantBytes(t, j.path("1", 2), j.block(1, 2))
	j.Stop()
	j.wantLogged("only some blocks of 1.lat were read")

	transposed, regridded := model.Plain(24, []int{7, 9, 5}, 2, 2, 1), model.Plain(24, []int{9, 7, 5}, 4, 1, 1)
	transposed.Prefix, regridded.Prefix = 8, 8
	for cause, other := range map[string]model.Rule{"global": transposed, "equal prefixes": regridded} {
		k := start(t, other, jobtest.Options{Nodes: 1, Backing: []string{j.Backing}})
		if _, err := os.ReadFile(k.path("1", 0)); err == nil {
			t.Errorf("a block was read despite %s", cause)
		}
		k.Stop()
		k.wantLogged(cause)
	}

	k := start(t, small(), jobtest.Options{Nodes: 1})
	must(t, os.WriteFile(k.final("bare"), k.rule.Payload(1), 0o644))
	must(t, os.WriteFile(k.final("short"), k.rule.Payload(1)[24:], 0o644))
	wantBytes(t, k.path("bare", 3), k.block(1, 3))
	if _, err := os.ReadFile(k.path("short", 0)); err == nil {
		t.Error("a block was read from a file of the wrong size")
	}
}
