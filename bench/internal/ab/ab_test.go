package ab_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/bench/internal/ab"
	"github.com/lexfs/lexfs/internal/jobtest"
)

// user is someone with a working directory and a backing directory.
type user struct {
	*testing.T
	home, backing string
}

func newUser(t *testing.T, files map[string]string) user {
	jobtest.NeedFUSE(t)
	u := user{t, t.TempDir(), filepath.Join(t.TempDir(), "it's here")}
	err := os.Mkdir(u.backing, 0o755)
	for name, text := range files {
		if err == nil {
			err = os.MkdirAll(filepath.Dir(filepath.Join(u.home, name)), 0o755)
		}
		if err == nil {
			err = os.WriteFile(filepath.Join(u.home, name), []byte(text), 0o755)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	return u
}

// prelude lets a job count its runs in $run, and tell with `mounted` which side it is on.
const prelude = `echo >>"$HOME/runs"; run=$(wc -l <"$HOME/runs"); mounted() { [ "$(stat -c %d .)" != "$(stat -c %d ..)" ]; }; `

func (u user) start(script string, flags ...string) *jobtest.Process {
	u.Helper()
	cmd := jobtest.Command(u, slices.Concat([]string{"ab", u.backing, "--memory", "64MiB"}, flags, []string{"--", "sh", "-ec", prelude + script})...)
	cmd.Dir, cmd.Env = u.home, append(cmd.Env, "HOME="+u.home)
	return jobtest.Spawn(u, cmd)
}

func (u user) compare(code int, script string, flags ...string) (r ab.Result) {
	u.Helper()
	got := u.start(script, append(flags, "--json")...).Wait()
	if err := json.Unmarshal([]byte(got.Stdout), &r); err != nil || got.Code != code {
		u.Fatalf("status %d, want %d: %v\n%s", got.Code, code, err, got.Stdout)
	}
	if left, _ := os.ReadDir(u.backing); len(left) > 0 != (code == 1) {
		u.Errorf("with status %d the backing holds %v", code, left)
	}
	return r
}

func TestIdenticalRunsInFreshDirectories(t *testing.T) {
	u := newUser(t, map[string]string{"deck/in.1": "one", "deck/in.2": "two", "tables/a/b": "b"})
	r := u.compare(0, `[ ! -e out ]; [ "$LEXFS_DIR" = "$(pwd)" ]; cat in.* tables/a/b >out; pwd >>out; echo more >>in.1; echo chatter`,
		"--repeat", "2", "--input", "deck/*", "--input", "tables")
	if want := []string{"direct", "lexfs", "lexfs", "direct"}; !slices.Equal(r.Order, want) || r.Bytes != ab.Identical || r.Files != 4 || len(r.Notes) > 0 {
		t.Errorf("%+v", r)
	}
	if l := r.Lexfs; len(l.Total.Samples) != 2 || l.Job.Median >= l.Durable.Median || l.Durable.Median >= l.Total.Median {
		t.Errorf("each time should include the one before: %+v", l)
	}
	if text, _ := os.ReadFile(filepath.Join(u.home, "deck/in.1")); string(text) != "one" {
		t.Errorf("the user's input became %q", text)
	}
}

func TestAJobThatDiffersFromItself(t *testing.T) {
	const script = `{ echo "run $run of a job"; head -c 1000 /dev/zero; echo $run; } >out`
	got := newUser(t, nil).start(script, "--repeat", "1").Wait()
	if got.Code != 1 || !strings.Contains(got.Stdout, "differs from itself") || strings.Contains(got.Stdout, "lexfs changed") ||
		!strings.Contains(got.Stdout, "as with --ignore out:4+1 --ignore out:1015+1\n") {
		t.Errorf("status %d:\n%s", got.Code, got.Stdout)
	}
	r := newUser(t, nil).compare(0, script, "--repeat", "1", "--ignore", "out:4+1", "--ignore", "out:0+10", "--ignore", "out:1015+1K")
	if r.Compared != 1005 {
		t.Errorf("%d bytes count as compared", r.Compared)
	}
}

const rule = `[[array]]
blocks = "b.{rank}"
file = "all"
grid = [2]
order = "fortran"
rank_order = "fortran"
`

func TestGhostSitesCount(t *testing.T) {
	// The walls hold values of their own, which a periodic rule drops. A record of the time follows.
	const script = `block() { printf "\4\0\0\000$1\4\0\0\0\1\0\0\0t\1\0\0\0"; }; block Wabc >b.0; block bcdW >b.1`
	parts := func(edge string) map[string]string {
		return map[string]string{"rules": rule + `part = [{name = "u", global = [4], dtype = "u1", halo = [1], edge = "` + edge +
			`", record = true}, {name = "time", dtype = "u1", record = true}]`}
	}
	flags := []string{"--repeat=1", "--rules=rules"}
	if r := newUser(t, parts("keep")).compare(0, script, flags...); r.Compared != 42 {
		t.Errorf("with the right rule: %+v", r)
	}
	r := newUser(t, parts("periodic")).compare(1, script, flags...)
	if len(r.Changed) != 2 || !r.Changed[1].Ghosts || r.Changed[1].Offset != 7 || !strings.Contains(r.Page().Verdict, "--ignore-ghosts") {
		t.Errorf("with the wrong rule: %+v", r)
	}
	flags = append(flags, "--ignore-ghosts")
	if r = newUser(t, parts("periodic")).compare(0, script, flags...); len(r.Ghosts) != 2 || r.Compared != 38 {
		t.Errorf("ignoring ghosts: %+v", r)
	}
	// Ghosts that differ from run to run must not hide a site that differs only through lexfs.
	r = newUser(t, parts("periodic")).compare(1, strings.Replace(script, "Wabc", "${run}$(mounted && echo X || echo a)bc", 1), flags...)
	if len(r.Changed) != 1 || r.Changed[0].AsIgnores()[0] != "b.0:5+1" || len(r.Unsteady) > 0 {
		t.Errorf("a wrong site beside ignored ghosts: %+v", r)
	}
}

func TestNpyBlocks(t *testing.T) {
	const script = `block() { printf "\223NUMPY\1\0v\0%-117s\n$1" "{'descr': '|u1', 'fortran_order': False, 'shape': (2,), }"; }
		block ab >b.0; block c$(mounted && echo X || echo d) >b.1`
	files := map[string]string{"rules": strings.ReplaceAll(rule, "fortran", "c") + "global = [4]\ndtype = \"u1\"\nheader = \"npy\""}
	r := newUser(t, files).compare(1, script, "--repeat=1", "--rules=rules")
	if len(r.Changed) != 1 || r.Changed[0].AsIgnores()[0] != "b.1:129+1" || r.Compared != 260 {
		t.Errorf("%+v", r)
	}
	r = newUser(t, files).compare(1, script, "--repeat=1", "--rules=rules", "--compare=all:cmp {a} {b}")
	if len(r.Changed) != 1 || r.Changed[0].Path != "b.1" || !strings.Contains(r.Changed[0].Detail, "--compare") || r.Judged != 2 {
		t.Errorf("a command should get each block as a file: %+v", r)
	}
}

func TestACommandCompares(t *testing.T) {
	// The first line differs, even in length, and the name is one that a shell must not read.
	const script = `{ seq -s " " $run; echo data; } >'$(touch read) "a" b.h5'; echo same >other; `
	flags := []string{"--repeat=1", "--compare", `*.h5:a=$(sed 1d {a}) && b=$(sed 1d '{b}') && [ "$a" = "$b" ] || { echo "not: $b"; false; }`, "--compare", "*.nc:false"}
	u := newUser(t, nil)
	r := u.compare(0, script, flags...)
	if _, err := os.Stat(filepath.Join(u.home, "read")); err == nil || r.Judged != 1 || r.Files != 1 || r.Compared != 5 || !strings.Contains(r.Notes[0], "*.nc") {
		t.Errorf("%v, %+v", err, r)
	}
	r = newUser(t, nil).compare(1, script+`if mounted; then sed -i s/data/date/ ./*.h5; fi`, flags...)
	if len(r.Changed) != 1 || r.Changed[0].Detail != "--compare: exit status 1: not: date" {
		t.Errorf("%+v", r)
	}
}

func TestLargeFilesAreTimedOnBothSides(t *testing.T) {
	u := newUser(t, map[string]string{"rules": rule + "global = [2097152]\nelement = 1"})
	r := u.compare(0, `hold() { sleep 0.3; dd if=/dev/zero bs=$1 count=$2 status=none; }
		mkdir 0/dir; hold 4K 768 >1/dir/tmp; mv 0/dir/tmp '0/dir/<out>'
		hold 64K 16 >0/b.0 & hold 64K 16 >1/b.1; wait; echo >0/small`,
		"--repeat=1", "--rules=rules", "--local-nodes=2", "--report=ab.html")
	if len(r.Large) != 2 {
		t.Fatalf("%+v", r)
	}
	for i, want := range []ab.LargeFile{{Path: "dir/<out>", Bytes: 3 << 20, JobWrite: 4 << 10}, {Path: "all", Bytes: 2 << 20, JobWrite: 64 << 10}} {
		l := r.Large[i]
		if l.Path != want.Path || l.Bytes != want.Bytes || l.JobWrite != want.JobWrite || l.BackingWrite <= l.JobWrite ||
			len(l.Direct.Samples) != 1 || len(l.Lexfs.Samples) != 1 || l.Lexfs.Median >= r.AllLarge.Lexfs.Median {
			t.Errorf("%+v, of %+v", l, r.AllLarge)
		}
	}
	if html, _ := os.ReadFile(filepath.Join(u.home, "ab.html")); !strings.Contains(string(html), "<td>&#39;dir/&lt;out&gt;&#39;</td>") {
		t.Errorf("the page does not list the file")
	}
}

func TestAChangeOnOneSideOnly(t *testing.T) {
	r := newUser(t, nil).compare(1, `echo $run >log; : >pid.$$; if mounted; then echo abXd; else echo abcd; fi >out`, "--repeat", "1")
	if r.Bytes != ab.Changed || len(r.Changed) != 1 || r.Changed[0].AsIgnores()[0] != "out:2+1" || r.Unsteady[0].Path != "log" {
		t.Errorf("%+v", r)
	}
	if text, err := os.ReadFile(filepath.Join(r.Kept, "2-lexfs", "out")); string(text) != "abXd\n" {
		t.Errorf("the run that differs was not kept: %v", err)
	}
}

func TestBlocksAreComparedThroughTheRules(t *testing.T) {
	u := newUser(t, map[string]string{"rules.toml": `[[array]]
blocks = "b.{rank}"
file = "all"
global = [4, 2]
grid = [2, 1]
element = 1
order = "fortran"
rank_order = "fortran"`})
	r := u.compare(0, `printf abef >0/b.0; printf cdgh >"$LEXFS_DIR/1/b.1"`, "--repeat", "1", "--rules", "rules.toml", "--local-nodes", "2")
	if r.Files != 2 || r.Compared != 8 {
		t.Errorf("%+v", r)
	}
}

func TestRelativeProgramsKeepWorking(t *testing.T) {
	u := newUser(t, map[string]string{"bin/job": "#!/bin/sh\necho done >out\n"})
	cmd := jobtest.Command(t, "ab", u.backing, "--repeat=1", "--report", "ab.html", "--", "env", "./bin/job")
	cmd.Dir = u.home
	got := jobtest.Spawn(t, cmd).Wait()
	html, _ := os.ReadFile(filepath.Join(u.home, "ab.html"))
	if got.Code != 0 || !strings.Contains(got.Stdout, "too noisy to say") || !strings.Contains(string(html), "<svg") {
		t.Errorf("status %d, a report of %d bytes:\n%s", got.Code, len(html), got.Stdout)
	}
}

func TestASignalEndsTheJobAndItsMount(t *testing.T) {
	u := newUser(t, nil)
	p := u.start(`echo >out; if mounted; then : >"$HOME/waiting"; sleep 600; fi`)
	jobtest.Eventually(t, "the second run", func() bool { _, err := os.Stat(filepath.Join(u.home, "waiting")); return err == nil })
	p.Signal(syscall.SIGTERM)
	got := p.Wait()
	if left, _ := os.ReadDir(u.backing); got.Code != 128+int(syscall.SIGTERM) || len(left) > 0 {
		t.Errorf("status %d, leaving %v", got.Code, left)
	}
}

func TestStops(t *testing.T) {
	for _, c := range []struct {
		script, flags string
		code          int
		text          string
	}{
		{"cat in", "--input a/in", 2, "wrote no file"},
		{"echo >beside", "--local-nodes 2", 2, "$LEXFS_DIR/0"},
		{"exit 7", "", 2, "failed without lexfs: exit status 7"},
		{"echo >out; if mounted; then exit 7; fi", "", 1, "failed through lexfs"},
		{"true", "--input absent*", 2, "no such file"},
		{"true", "--input */in", 2, "both be copied"},
		{"true", "--input a/in b/in", 2, "quote"},
		{"true", "--compare *.h5", 2, "GLOB:CMD"},
		{"true", "--compare *.h5:no-such-diff", 2, "no program no-such-diff"},
		{"true", "--compare *.h5:cmp'x{a}'", 2, "quoted string"},
		{"true", "--ignore out:12", 2, "OFFSET+LEN"},
	} {
		u := newUser(t, map[string]string{"a/in": "a", "b/in": "b"})
		got := u.start(c.script, strings.Fields(c.flags)...).Wait()
		if left, _ := os.ReadDir(u.backing); got.Code != c.code || !strings.Contains(got.Stderr, c.text) || len(left) > 0 {
			t.Errorf("%+v: status %d, leaving %v:\n%s", c, got.Code, left, got.Stderr)
		}
	}
}
