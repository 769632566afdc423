package blocks

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

const headerSize = 37

func withHeader(rule model.Rule) model.Rule {
	rule.Offset = headerSize
	return rule
}

func header(n int) []byte { return bytes.Repeat([]byte{byte(n)}, headerSize) }

func (j job) writeHeader(step string, p []byte) {
	j.t.Helper()
	f := j.open(j.at(0, step+".lat"), os.O_CREATE|os.O_WRONLY)
	j.writeAt(f, p, 0)
	must(j.t, f.Close())
}

func (j job) wantHeader(step string, p []byte, dump int) {
	j.t.Helper()
	wantFile(j.t, j.final(step), p, j.rule.Payload(uint64(dump)), j.rule.Element)
}

// beginSecondDump publishes dump 1 of x, and has rank 0 alone write its block of dump 2.
func (j job) beginSecondDump() {
	j.t.Helper()
	j.write("x", 1, 0, 1, 2, 3)
	j.write("x", 2, 0)
}

// showSecondHeader leaves x.lat open, with dump 1's payload under the header of the unfinished dump 2.
func (j job) showSecondHeader() {
	j.t.Helper()
	j.writeHeader("x", header(1))
	j.write("x", 1, 0, 1, 2, 3)
	j.writeHeader("x", header(2))
	j.write("x", 2, 0)
	j.open(j.at(0, "x.lat"), os.O_RDWR)
}

func (j job) wantIncomplete(step string) {
	j.t.Helper()
	if r := jobtest.Lexfs(j.t, "check", j.final(step)); r.Code != 1 || !strings.Contains(r.Stdout, "incomplete") {
		j.t.Errorf("the file has another dump's header, and check gave %+v", r)
	}
}

func (j job) crash() {
	for _, d := range j.Daemons {
		d.Signal(syscall.SIGKILL)
	}
	j.Wait()
}

func (j job) terminate() {
	for _, d := range j.Daemons {
		d.Signal(syscall.SIGTERM)
	}
	j.Wait()
}

func TestAHeaderThatRacesWithPublishingIsKept(t *testing.T) {
	j := start(t, withHeader(model.Plain(576, []int{16, 16, 16}, 2, 1, 1)), jobtest.Options{})
	first, last := j.block(1, 0), j.block(1, 1)
	for i := range 12 {
		step := string(rune('a' + i/2))
		must(t, os.WriteFile(j.path(step, 0), first, 0o644))
		f := j.open(j.path(step, 1), replace)
		j.writeAt(f, last, 0)
		var closing sync.WaitGroup
		closing.Go(func() {
			if err := f.Close(); err != nil {
				t.Error(err)
			}
		})
		time.Sleep(time.Duration(i*i) * 200 * time.Microsecond) // any delay is right; these spread the cases
		j.writeHeader(step, header(i+1))
		closing.Wait()
		if got, err := os.ReadFile(j.final(step)); err != nil || !bytes.HasPrefix(got, header(i+1)) {
			t.Fatalf("round %d lost its header, with error %v", i, err)
		}
	}
	j.wantHeader("f", header(12), 1)
}

func TestAHeaderGoesWithItsDump(t *testing.T) {
	j := start(t, withHeader(small()), jobtest.Options{})
	for dump := 1; dump <= 2; dump++ {
		j.writeHeader("first", header(dump))
		j.write("first", dump, 1, 0, 2, 3)

		j.write("last", dump, 0, 1, 2, 3)
		j.writeHeader("last", header(dump))

		// The second write changes a part of the first, while other ranks are still writing.
		j.writeHeader("both", header(dump))
		j.write("both", dump, 0, 1)
		j.writeHeader("both", []byte("sum"))
		j.write("both", dump, 2, 3)
	}
	before, err := os.Stat(j.final("first"))
	must(t, err)
	j.writeHeader("first", header(3))
	j.writeHeader("both", header(3))
	j.writeHeader("alone", header(3))
	j.writeHeader("begun", header(3))
	for _, step := range []string{"first", "last", "both", "begun"} {
		j.write(step, 3, 1)
	}
	jobtest.Lexfs(t, "sync", j.Mounts[0]) // so that no file is rejected merely for being in flight
	j.crash()

	j.wantHeader("first", header(2), 2)
	j.wantHeader("last", header(2), 2)
	j.wantHeader("both", append([]byte("sum"), header(2)[3:]...), 2)
	if after, err := os.Stat(j.final("first")); err != nil || !after.ModTime().Equal(before.ModTime()) {
		t.Errorf("a header that was taken back left its time on the file, with error %v", err)
	}
	r := jobtest.Lexfs(t, "check", j.Backing, "--latest", "*.lat")
	if strings.TrimSpace(r.Stdout) != j.final("both") {
		t.Errorf("the latest is %q: %s", r.Stdout, r.Stderr)
	}
}

// Whoever opens the final name is shown the newest header, which is not the published dump's.
func TestAHeaderThatIsOpenAtTerminationIsPutBack(t *testing.T) {
	j := start(t, withHeader(small()), jobtest.Options{})
	j.showSecondHeader()
	j.terminate()
	j.wantFailure("missing: ranks 1")
	j.wantHeader("x", header(1), 1)
	if r := jobtest.Lexfs(t, "check", j.final("x")); r.Code != 0 {
		t.Errorf("dump 1 is whole, and check gave %+v", r)
	}
}

func TestAHeaderThatCannotBePutBackIsReported(t *testing.T) {
	jobtest.NeedRoot(t)
	jobtest.Need(t, "setpriv")
	j := start(t, withHeader(small()), jobtest.Options{Prepare: func(_ int, cmd *exec.Cmd) {
		bound := exec.Command("setpriv", append([]string{"--bounding-set", "-dac_override"}, cmd.Args...)...) // so that modes apply to root
		cmd.Path, cmd.Args = bound.Path, bound.Args
	}})
	j.writeHeader("x", header(1))
	j.beginSecondDump()
	f := j.open(j.at(0, "x.lat"), os.O_RDWR)
	j.writeAt(f, header(2), 0)
	must(t, f.Chmod(0o444))
	wantErrno(t, f.Close(), syscall.EACCES)
	j.wantFailure("its header may be that of another dump")
	j.wantIncomplete("x")
}

func TestACrashWhileAnotherDumpsHeaderIsShownIsReported(t *testing.T) {
	j := start(t, withHeader(small()), jobtest.Options{})
	j.showSecondHeader()
	j.crash()
	j.wantIncomplete("x")
}

// If it left flight before that, a crash in between would leave dump 1 with the header of dump 2, and no record.
func TestAFileStaysInFlightUntilItsHeaderIsBack(t *testing.T) {
	j := start(t, withHeader(small()), jobtest.Options{})
	j.beginSecondDump()
	jobtest.Lexfs(t, "sync", j.Mounts[0])
	flights := func() (n int) {
		journals, _ := filepath.Glob(j.Backing + "/.lexfs-test/*/journal*")
		for _, name := range journals {
			text, err := os.ReadFile(name)
			must(t, err)
			n += len(regexp.MustCompile(`begin .* "x.lat"`).FindAll(text, -1))
		}
		return n
	}
	before := flights()
	f := j.open(j.at(0, "x.lat"), os.O_WRONLY)
	j.writeAt(f, header(2), 0)
	must(t, f.Sync(), f.Close())
	if n := flights() - before; n != 1 {
		t.Errorf("the file went into flight %d times, want once", n)
	}
	j.wantFailure("missing: ranks 1")
	j.wantPublished("x", 1)
}

func TestAChildsCloseDoesNotEndTheFlightOfAHeader(t *testing.T) {
	j := start(t, withHeader(small()), jobtest.Options{})
	j.beginSecondDump()
	dd := exec.Command("dd", "conv=notrunc,fsync")
	dd.Stdin, dd.Stdout = bytes.NewReader(header(2)), j.open(j.at(0, "x.lat"), os.O_WRONLY)
	must(t, dd.Run())
	j.crash()
	j.wantIncomplete("x")
}

func TestARenameDoesNotTakeAnotherDumpsHeaderAlong(t *testing.T) {
	j := start(t, withHeader(small()), jobtest.Options{})
	j.beginSecondDump()
	f := j.open(j.at(0, "x.lat"), os.O_WRONLY)
	j.writeAt(f, header(2), 0)
	wantErrno(t, os.Rename(j.at(0, "x.lat"), j.at(0, "old.lat")), syscall.EBUSY)
	must(t, f.Close(), os.Rename(j.at(0, "x.lat"), j.at(0, "old.lat")))
	j.write("x", 2, 1, 2, 3)
	j.Stop()
	j.wantPublished("old", 1)
	j.wantHeader("x", header(2), 2)
}

func TestAHomeThatHasUnmountedStillPutsAHeaderBack(t *testing.T) {
	for gone := range 2 { // one of them is the home
		j := start(t, withHeader(small()), jobtest.Options{})
		j.write("x", 1, 0, 1, 2, 3)
		j.Daemons[gone].Signal(syscall.SIGTERM)
		jobtest.Eventually(t, "it has unmounted", func() bool { return !jobtest.Mounted(j.Mounts[gone]) })
		j.Mounts = []string{j.Mounts[1-gone], j.Mounts[1-gone]}
		j.write("x", 2, 0)
		j.writeHeader("x", header(2))
		j.wantPublished("x", 1)
		j.write("x", 2, 1, 2, 3)
		j.wantHeader("x", header(2), 2)
		j.terminate()
	}
}

func TestAHeaderWriteDoesNotSpareARestartItsCheck(t *testing.T) {
	j := start(t, withHeader(small()), jobtest.Options{})
	j.write("x", 1, 0, 1, 2, 3)
	j.writeAt(j.open(j.final("x"), os.O_WRONLY), []byte("12345678"), 1000)
	for rank := range 3 {
		_, err := os.ReadFile(j.path("x", rank))
		must(t, err)
	}
	j.writeHeader("x", header(2))
	_, err := os.ReadFile(j.path("x", 3))
	wantErrno(t, err, syscall.EIO)
	j.wantFailure("x.lat is corrupt")
}
