package blocks

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

// A life is a whole job, drawn from a seed: launches of ranks that fork, run ahead of each other, write short
// blocks, delete old dumps and are killed, until the job ends or crashes. After every step each published file
// must be one whole dump, and if there has been a good checkpoint there must still be one.
//
// It stays clear of what docs/block-names.md says cannot be known: a launch with no name does not die in its
// first dump, and a rank closes an empty block only after a whole dump, in a launch that runs to its end.
type life struct {
	habits
	t       *testing.T
	seed    uint64
	random  *rand.Rand
	rule    model.Rule
	world   *tree
	broken  func() bool
	backing string
	story   []string

	payloads   [][]byte     // by dump; every launch has dumps of its own
	headed     map[int]bool // the dumps whose header has been written
	excused    map[int]bool // those left with the header of a dump that never began
	awaiting   bool         // a header has been written, and no block of its dump begun
	reached    int          // the last step that all ranks of a launch have been through
	good       bool
	wroteShort bool
	flawed     bool // something has happened that may fail the job
}

// habits are what stays the same through a life.
type habits struct {
	Ranks                  int
	Background, Steps      bool // Steps: each dump has a name of its own
	Named, Launcher, Forks bool // Forks: each block is written by a new child of the rank
	Lockstep, Truncates    bool
	Header, Deletes        string
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func newLife(t *testing.T, seed uint64) *life {
	r := rand.New(rand.NewPCG(seed, 0))
	coin := func() bool { return r.IntN(2) == 0 }
	h := habits{2 + r.IntN(3), coin(), coin(), coin(), coin(), r.IntN(4) == 0, coin(), r.IntN(4) > 0, pick(r, "", "", "", "first", "last", "both"), ""}
	if h.Deletes = pick(r, "", "", "own"); h.Steps {
		h.Deletes = pick(r, "", "blocks", "file")
	}
	// A rank that runs ahead and deletes its last block can keep a launch from ever having a whole dump.
	h.Lockstep = h.Lockstep || !h.Named && (h.Deletes == "own" || h.Deletes == "blocks")
	l := &life{habits: h, t: t, seed: seed, random: r, rule: model.Plain(8, []int{2 * h.Ranks, 3}, h.Ranks, 1),
		headed: map[int]bool{}, excused: map[int]bool{}, payloads: [][]byte{nil}}
	if h.Header != "" {
		l.rule.Offset = headerSize
	}
	return l
}

func (l *life) failf(format string, args ...any) {
	l.t.Helper()
	l.t.Fatalf("seed %d, %+v: %s\n%s", l.seed, l.habits, fmt.Sprintf(format, args...), strings.Join(l.story, "\n"))
}

// A step is one action of a rank.
type step struct {
	dump int // counted within the launch
	what string
	act  func() error
}

// program returns what a rank does in one dump. It writes only the first keep bytes, unless that is negative.
func (l *life) program(parent, rank, dump, name, keep int) (steps []step) {
	add := func(what string, act func() error) {
		steps = append(steps, step{what: fmt.Sprintf("rank %d, dump %d as %d: %s", rank, dump, name, what), act: act})
	}
	writer := parent
	do := func(p int, o Order) error {
		o.Node = rank
		return l.world.do(p, o)
	}
	writeHeader := func(first bool) func() error {
		return func() error {
			l.headed[dump] = true
			l.awaiting = first
			return cmp.Or(do(parent, Order{Op: "open", Name: fmt.Sprint(name, ".lat"), Flags: os.O_CREATE | os.O_WRONLY}),
				do(parent, Order{Op: "write", Data: header(dump)}), do(parent, Order{Op: "close"}))
		}
	}
	data, block := job{rule: l.rule}.block(dump, rank), fmt.Sprintf("b.%d.%d", name, rank)
	if rank == 0 && (l.Header == "first" || l.Header == "both") {
		add("header", writeHeader(true))
	}
	add("open", func() error {
		flags := os.O_CREATE | os.O_WRONLY
		if l.Truncates || keep == 0 {
			flags |= os.O_TRUNC
		}
		if l.Forks {
			writer = l.world.spawn(parent, "", 0)
		}
		if l.Deletes == "own" {
			_ = do(writer, Order{Op: "unlink", Name: block}) // it may not exist
		}
		return do(writer, Order{Op: "open", Name: block, Flags: flags})
	})
	write := func(what string, p []byte, off int) {
		add(what, func() error {
			l.awaiting = l.awaiting && rank != 0
			return do(writer, Order{Op: "write", Data: p, Off: int64(off)})
		})
	}
	if keep >= 0 {
		data = data[:keep]
	}
	if keep != 0 {
		if l.random.IntN(3) == 0 {
			write("zeros", make([]byte, len(data)), 0)
			add("fork", func() error { return do(writer, Order{Op: "fork"}) })
		}
		cut := 1 + l.random.IntN(len(data)-1)
		write("first part", data[:cut], 0)
		write(fmt.Sprint("up to byte ", len(data)), data[cut:], cut)
	}
	add("close", func() error {
		if l.Forks {
			defer l.world.kill(writer)
		}
		return do(writer, Order{Op: "close"})
	})
	if rank == 0 && (l.Header == "last" || l.Header == "both") {
		add("header", writeHeader(false))
	}
	if old := map[string]string{"blocks": fmt.Sprintf("b.%d.%d", name-1, rank), "file": fmt.Sprint(name-1, ".lat")}[l.Deletes]; old != "" && (rank == 0 || l.Deletes == "blocks") {
		add("delete "+old, func() error {
			_ = do(parent, Order{Op: "unlink", Name: old}) // likewise
			return nil
		})
	}
	return steps
}

// launch plays one launch, and returns its last dump if it ran to its end with nothing wrong. It stops
// for good once over reports true.
func (l *life) launch(number int, last bool, over func() bool) (final int) {
	r, parent, name := l.random, 0, ""
	if l.Launcher {
		parent = l.world.spawn(0, "", 0)
	}
	if l.Named {
		name = strconv.Itoa(number)
	}
	var ranks []int
	for range l.Ranks {
		ranks = append(ranks, l.world.spawn(parent, name, l.Ranks))
	}
	base, dumps, dies := 0, 1+r.IntN(4), !last || r.IntN(4) == 0
	if l.Steps {
		base = max(0, l.reached-r.IntN(2))
	}
	programs, total, clean := make([][]step, l.Ranks), 0, true
	for i := range dumps {
		dump, shortRank, keep := len(l.payloads), -1, 0
		l.payloads, final = append(l.payloads, l.rule.Payload(uint64(dump))), dump
		if r.IntN(8) == 0 && l.Header == "" && (l.Named || i > 0) {
			shortRank, keep, clean = r.IntN(l.Ranks), pick(r, 0, 2+r.IntN(40), 2+r.IntN(40)), false
			if keep == 0 && (dies || !l.Truncates || i == 0 || l.wroteShort) {
				keep = 9
			}
			l.wroteShort = true
		}
		for rank := range programs {
			n := map[bool]int{true: keep, false: -1}[rank == shortRank]
			steps := l.program(ranks[rank], rank, dump, map[bool]int{true: base + i + 1}[l.Steps], n)
			for s := range steps {
				steps[s].dump = i
			}
			programs[rank], total = append(programs[rank], steps...), total+len(steps)
		}
	}
	death, rank := r.IntN(total), 0
	for taken := 0; !over(); taken++ {
		slowest := dumps
		for _, p := range programs {
			if len(p) > 0 {
				slowest = min(slowest, p[0].dump)
			}
		}
		if l.reached = base + slowest; slowest == dumps {
			break
		}
		if dies && taken >= death && (l.Named || slowest > 0) {
			l.story, clean = append(l.story, "killed"), false
			l.excuse()
			break
		}
		// A rank tends to keep its turn, so that some get far ahead.
		for r.IntN(4) == 0 || len(programs[rank]) == 0 || l.Lockstep && programs[rank][0].dump > slowest {
			rank = r.IntN(l.Ranks)
		}
		s := programs[rank][0]
		programs[rank], l.story = programs[rank][1:], append(l.story, s.what)
		if err := s.act(); err != nil {
			if l.story = append(l.story, "    "+err.Error()); clean && !l.flawed && !l.broken() {
				l.failf("a call failed")
			}
			clean = false
			break // as an application would, which then dies
		}
		if !over() {
			l.check()
		}
	}
	for len(l.world.running) > 0 {
		l.world.kill(l.world.running[len(l.world.running)-1])
	}
	if l.flawed = l.flawed || !clean; !clean {
		return 0
	}
	return final
}

// excuse is for a launch that dies between a header and its blocks. The header may then be any earlier dump's last.
func (l *life) excuse() {
	for dump := range l.payloads {
		l.excused[dump] = l.excused[dump] || l.awaiting
	}
}

// check looks at the backing directory.
func (l *life) check() {
	found := false
	// A file that goes meanwhile has made way for another, which a second pass finds.
	names := len(l.payloads) + 1
	for i := 0; i < names || !found && l.good && i < 2*names; i++ {
		name := i % names
		got, err := os.ReadFile(filepath.Join(l.backing, fmt.Sprint(name, ".lat")))
		if err != nil || len(got) <= l.rule.Offset {
			continue
		}
		dump := slices.IndexFunc(l.payloads, func(p []byte) bool { return bytes.Equal(p, got[l.rule.Offset:]) })
		if dump < 0 {
			l.failf("%d.lat is of no one dump", name)
		}
		// A header may have been on its way back when the backing failed.
		if l.headed[dump] && !l.awaiting && !l.broken() && !l.excused[dump] && !bytes.Equal(got[:headerSize], header(dump)) {
			l.failf("%d.lat has dump %d under the header of dump %d", name, dump, got[0])
		}
		found = true
	}
	if l.good && !found {
		l.failf("no checkpoint is left")
	}
	l.good = found
}

// A stage is a world whose job can be ended.
type stage interface {
	world
	// doom makes the job crash or its disk fail at some point, and returns a function that tells whether it has crashed.
	doom(r *rand.Rand) func() bool
	// broken reports whether it has crashed or its disk has failed.
	broken() bool
	// end ends the job, and reports whether it failed.
	end() (failed bool)
}

func (l *life) play(s stage, backing string) {
	l.world, l.broken, l.backing = &tree{world: s}, s.broken, backing
	over := func() bool { return false }
	if l.random.IntN(4) == 0 {
		over = s.doom(l.random)
	}
	final, launches := 0, 1+l.random.IntN(3)
	for n := 0; n < launches && !over(); n++ {
		l.story = append(l.story, "launch")
		final = l.launch(n, n == launches-1, over)
	}
	failed := s.end()
	l.check()
	for name := range len(l.payloads) + 1 {
		file := filepath.Join(backing, fmt.Sprint(name, ".lat"))
		got, _ := os.ReadFile(file)
		text, err := os.ReadFile(file + ".json")
		if len(got) > l.rule.Offset && err == nil {
			if sum := model.SciDAC(got[l.rule.Offset:], l.rule.Element); !bytes.Contains(text, fmt.Appendf(nil, "%08x", sum.A)) {
				l.failf("%d.lat has another dump's description", name)
			}
		}
	}
	if s.broken() {
		return
	}
	if failed && !l.flawed {
		l.failf("the job failed")
	}
	got, _ := os.ReadFile(filepath.Join(backing, fmt.Sprint(map[bool]int{true: l.reached}[l.Steps], ".lat")))
	if final > 0 && !bytes.HasSuffix(got, l.payloads[final]) && (l.Named || !failed || !l.wroteShort) {
		l.failf("the last launch ran to its end, but its last dump is not published")
	}
}

// tree remembers the processes of a world, so that a launch can be killed with all its children.
type tree struct {
	world
	running []int
}

func (t *tree) spawn(parent int, launch string, ranks int) int {
	p := t.world.spawn(parent, launch, ranks)
	t.running = append(t.running, p)
	return p
}

func (t *tree) kill(p int) {
	t.running = slices.DeleteFunc(t.running, func(o int) bool { return o == p })
	t.world.kill(p)
}

// seeds returns those that $LEXFS_TEST_SEEDS gives as FIRST-LAST, or else the first n.
func seeds(t *testing.T, n uint64) (all []uint64) {
	first, last := uint64(0), n-1
	if text := os.Getenv("LEXFS_TEST_SEEDS"); text != "" {
		_, err := fmt.Sscanf(text, "%d-%d", &first, &last)
		must(t, err)
	}
	for seed := first; seed <= last; seed++ {
		all = append(all, seed)
	}
	return all
}

// mounted is a stage of real daemons, which a crash kills between two steps.
type mounted struct {
	*processes
	steps int
}

func (m *mounted) doom(r *rand.Rand) func() bool {
	m.steps = 1 + r.IntN(150)
	return func() bool { return m.steps == 0 }
}

func (m *mounted) do(p int, o Order) error {
	if m.steps == 0 {
		return syscall.ENOTCONN
	}
	err := m.processes.do(p, o)
	if m.steps--; m.steps == 0 {
		m.crash()
	}
	return err
}

func (m *mounted) broken() bool { return m.steps == 0 }

func (m *mounted) end() bool {
	return m.steps == 0 || slices.ContainsFunc(m.End(), func(r jobtest.Result) bool { return r.Code != 0 })
}

func TestLivesThroughMounts(t *testing.T) {
	t.Parallel()
	for _, seed := range seeds(t, 4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			l := newLife(t, seed)
			j := start(t, l.rule, jobtest.Options{Flags: []string{"--drain", map[bool]string{true: "background", false: "close"}[l.Background]}})
			l.play(&mounted{processes: j.processes(), steps: -1}, j.Backing)
		})
	}
}
