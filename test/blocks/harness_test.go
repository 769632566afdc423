// Package blocks tests block names through real daemons and real mounts.
package blocks

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

// small is four ranks of uneven blocks.
func small() model.Rule { return model.Plain(24, []int{9, 7, 5}, 2, 2, 1) }

// A job has one rule. Its blocks are b.STEP.RANK unless the rule says otherwise, and its files STEP.lat.
type job struct {
	*jobtest.Job
	t    *testing.T
	rule model.Rule
}

func start(t *testing.T, rule model.Rule, o jobtest.Options) job {
	t.Helper()
	return job{startWith(t, strings.Replace(rule.Text(), `"g/`, `"`, 1), o), t, rule}
}

func startWith(t *testing.T, rules string, o jobtest.Options) *jobtest.Job {
	t.Helper()
	path := filepath.Join(t.TempDir(), "rules.toml")
	must(t, os.WriteFile(path, []byte(rules), 0o644))
	if o.Nodes == 0 && len(o.Backing) < 2 {
		o.Nodes = 2
	}
	o.Flags = append(o.Flags, "--rules", path)
	return jobtest.Start(t, o)
}

var must = jobtest.Must

func wantErrno(t *testing.T, err error, want syscall.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

// at is a name as the node of a rank sees it.
func (j job) at(rank int, name string) string { return j.Path(rank%len(j.Mounts), name) }

func (j job) path(step string, rank int) string {
	return j.at(rank, fmt.Sprintf("b.%s.%d", step, rank))
}

// block is what a rank writes in a dump. Each dump has other bytes.
func (j job) block(dump, rank int) []byte {
	rule := j.rule
	rule.Naming = "{rank}"
	prefix := func(rank int) []byte { return model.Noise(uint64(rank), rule.Prefix) }
	return rule.Blocks(rule.Payload(uint64(dump)), prefix, false)[fmt.Sprint(rank)]
}

func (j job) write(step string, dump int, ranks ...int) {
	j.t.Helper()
	for _, rank := range ranks {
		must(j.t, os.WriteFile(j.path(step, rank), j.block(dump, rank), 0o644))
	}
}

func (j job) remove(step string, ranks ...int) {
	j.t.Helper()
	for _, rank := range ranks {
		must(j.t, os.Remove(j.path(step, rank)))
	}
}

func (j job) open(path string, flags int) *os.File {
	j.t.Helper()
	f, err := os.OpenFile(path, flags, 0o644)
	must(j.t, err)
	j.t.Cleanup(func() { f.Close() })
	return f
}

func (j job) writeAt(f *os.File, p []byte, off int) {
	j.t.Helper()
	_, err := f.WriteAt(p, int64(off))
	must(j.t, err)
}

func wantBytes(t *testing.T, path string, want []byte) {
	t.Helper()
	got, err := os.ReadFile(path)
	must(t, err)
	if !bytes.Equal(got, want) {
		t.Fatalf("%s has %d bytes that are not the %d expected", path, len(got), len(want))
	}
}

func wantSize(t *testing.T, path string, want int) {
	t.Helper()
	st, err := os.Stat(path)
	must(t, err)
	if st.Size() != int64(want) {
		t.Fatalf("%s has size %d, want %d", path, st.Size(), want)
	}
}

func wantAbsent(t *testing.T, path string) {
	t.Helper()
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("%s should not exist, but stat gives %v", path, err)
	}
}

func wantListing(t *testing.T, dir string, want ...string) {
	t.Helper()
	got := jobtest.Names(t, dir)
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Fatalf("%s holds %q, want %q", dir, got, want)
	}
}

// wantFile checks a global file, and the checksum in its description.
func wantFile(t *testing.T, path string, header, payload []byte, element int) {
	t.Helper()
	wantBytes(t, path, slices.Concat(header, payload))
	text, err := os.ReadFile(path + ".json")
	must(t, err)
	var d struct{ SciDAC struct{ SumA, SumB string } }
	must(t, json.Unmarshal(text, &d))
	sum := model.SciDAC(payload, element)
	if got, want := d.SciDAC.SumA+d.SciDAC.SumB, fmt.Sprintf("%08x%08x", sum.A, sum.B); got != want {
		t.Fatalf("%s is described with checksum %s, want %s", path, got, want)
	}
}

func (j job) final(step string) string { return filepath.Join(j.Backing, step+".lat") }

func (j job) wantPublished(step string, dump int) {
	j.t.Helper()
	wantFile(j.t, j.final(step), make([]byte, j.rule.Offset), j.rule.Payload(uint64(dump)), j.rule.Element)
}

func logs(j *jobtest.Job) (all string) {
	for _, d := range j.Daemons {
		all += d.Stderr()
	}
	return all
}

func (j job) wantLogged(texts ...string) {
	j.t.Helper()
	for _, text := range texts {
		if !strings.Contains(logs(j.Job), text) {
			j.t.Errorf("no daemon logged %q", text)
		}
	}
}

// wantFailure ends the job, which must fail and say why.
func (j job) wantFailure(texts ...string) {
	j.t.Helper()
	if !slices.ContainsFunc(j.End(), func(r jobtest.Result) bool { return r.Code == 1 }) {
		j.t.Error("no daemon exited with status 1")
	}
	j.wantLogged(texts...)
}

// secondPass is in the log of a home that had to read a checkpoint back.
const secondPass = "reading the checkpoint back"
