package blocks

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestMvMovesACheckpointAsItsFile(t *testing.T) {
	// The glob comes to the file after the blocks, or before them.
	for _, kind := range []string{"lat", "-all"} {
		rule := small()
		j := job{startWith(t, strings.Replace(rule.Text(), "g/{step}.lat", "b.{step}."+kind, 1), jobtest.Options{}), t, rule}
		j.write("5", 1, 0, 1, 2, 3)
		j.write("6", 2, 0, 1, 2, 3)
		j.shell(`export LC_ALL=C; cd $A; mkdir keep; mv b.5.* keep/; mv -i $B/b.6.` + kind + `* $B/keep </dev/null`)
		five, six := "b.5."+kind, "b.6."+kind
		wantListing(t, j.Mounts[0], "keep")
		wantListing(t, j.at(0, "keep"), five, five+".json", six, six+".json")
		wantFile(t, filepath.Join(j.Backing, "keep", five), nil, rule.Payload(1), rule.Element)
		wantFile(t, filepath.Join(j.Backing, "keep", six), nil, rule.Payload(2), rule.Element)

		// Blocks that are moved without their file become files of their own.
		j.shell(`cd $B; mv keep/b.6.* .; mkdir out; mv b.6.[0-3] out`)
		wantBytes(t, filepath.Join(j.Backing, "out/b.6.2"), j.block(2, 2))
		wantListing(t, j.Mounts[0], "keep", "out")
		j.Stop()
	}
}

func TestAPlaceholderOfDigitsTellsAFileFromItsBlocks(t *testing.T) {
	rule := small()
	rule.Naming = "pickup.{step:d}.{rank:03}.data"
	j := job{startWith(t, strings.Replace(rule.Text(), "g/{step}.lat", "pickup.{step}.data", 1), jobtest.Options{}), t, rule}
	j.shell(`
		for rank in 0 1 2 3; do cp 1.$rank $A/pickup.0072.00$rank.data; done
		cmp 1.2 $B/pickup.0072.002.data
		cp 2.0 $A/pickup.ckptA.000.data`)
	wantFile(t, j.at(1, "pickup.0072.data"), nil, rule.Payload(1), rule.Element)
	j.Stop()
	wantListing(t, j.Backing, "pickup.0072.data", "pickup.0072.data.json", "pickup.ckptA.000.data")
}

func TestDuCountsTheBytesOnceAndArchiversStillFindThem(t *testing.T) {
	j := start(t, model.Plain(1024, []int{256}, 4), jobtest.Options{})
	j.write("x", 1, 0, 1, 2, 3)
	j.shell(`
		test $(du -sk $A | cut -f1) -lt $(($(du -sk $BACKING/x.lat | cut -f1) * 5 / 4))
		tar -C $A -cSf - b.x.2 | tar -xf -
		cmp b.x.2 1.2
		cp $B/b.x.3 copy
		cmp copy 1.3`)
}

func TestLinksMayBeNamedLikeBlocks(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("1", 1, 0, 1, 2, 3)
	j.write("2", 2, 0, 1, 2, 3)
	j.shell(`
		for dump in 1 2; do for rank in 0 1 2 3; do
			ln -sf b.$dump.$rank $A/b.latest.$rank
			cmp $B/b.latest.$rank $dump.$rank
		done; done
		rm $B/b.latest.*
		for rank in 0 1 2 3; do ln $A/b.1.$rank $A/b.hard.$rank; done
		cp 3.0 $A/old
		ln $A/old $A/b.old.0
		cmp $B/b.old.0 3.0`)
	for step, dump := range map[string]int{"1": 1, "2": 2, "hard": 1} {
		j.wantPublished(step, dump)
	}
}

// $LEXFS_TEST_LISTING gives another size as CHECKPOINTSxRANKS.
func TestAListingIsMadeAsItIsRead(t *testing.T) {
	checkpoints, ranks := 3, 700
	if size := os.Getenv("LEXFS_TEST_LISTING"); size != "" {
		_, err := fmt.Sscanf(size, "%dx%d", &checkpoints, &ranks)
		must(t, err)
	}
	j := start(t, model.Plain(1, []int{ranks}, ranks), jobtest.Options{Nodes: 1})
	for step := range checkpoints {
		must(t, os.WriteFile(j.final(strconv.Itoa(step)), make([]byte, ranks), 0o644))
	}
	must(t, os.WriteFile(filepath.Join(j.Backing, "b.0.300"), nil, 0o644)) // listed once
	j.remove("1", 5)
	peak, began := j.peakKiB(), time.Now()
	dir := j.open(j.Mounts[0], os.O_RDONLY)
	names, err := dir.Readdirnames(-1)
	must(t, err)
	t.Logf("%d names in %v; the daemon's peak went from %d to %d KiB", len(names), time.Since(began), peak, j.peakKiB())
	seen := map[string]bool{}
	for _, name := range names {
		seen[name] = true
	}
	if want := checkpoints*(ranks+1) - 1; len(names) != want || len(seen) != want || seen["b.1.5"] || !seen[fmt.Sprint("b.1.", ranks-1)] {
		t.Errorf("%d names, %d of them different; want %d", len(names), len(seen), want)
	}

	// Nobody could wait for the whole of this one.
	const many = 1 << 20
	j = start(t, model.Plain(1, []int{many}, many), jobtest.Options{Nodes: 1})
	for step := range 1000 {
		must(t, os.WriteFile(j.final(strconv.Itoa(step)), nil, 0o644))
	}
	dir = j.open(j.Mounts[0], os.O_RDONLY)
	for range 2 {
		if names, err = dir.Readdirnames(2000); err != nil || !strings.HasSuffix(names[1999], ".999") {
			t.Fatalf("got %d names and %v", len(names), err)
		}
		_, err = dir.Seek(0, io.SeekStart)
		must(t, err)
	}
	must(t, dir.Close())
}

func (j job) peakKiB() (n int) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", j.Pid(0)))
	must(j.t, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &n)
	must(j.t, err)
	return n
}

func TestAWrongRuleIsOneLineHoweverManyRanks(t *testing.T) {
	for text, write := range map[string]func(j job, rank int) error{
		"is too long": func(j job, rank int) error {
			return os.WriteFile(j.path("x", rank), append(j.block(1, rank), 0), 0o644)
		},
		"the rule does not fit": func(j job, rank int) error { return os.WriteFile(j.path("x", rank), j.block(1, rank)[:20], 0o644) },
		"outside the grid":      func(j job, rank int) error { return os.WriteFile(j.path("x", 4+rank), nil, 0o644) },
		"the record marker at": func(j job, rank int) error {
			return os.WriteFile(j.path("x", rank), make([]byte, len(j.block(1, rank))), 0o644)
		},
	} {
		t.Run(text, func(t *testing.T) {
			rule := small()
			rule.Records, rule.Subrecord = 1, 1<<30
			j := start(t, rule, jobtest.Options{})
			for rank := range 4 {
				_ = write(j, rank) // as most applications do
			}
			jobtest.Eventually(t, "the line, before the job ends", func() bool { return strings.Contains(logs(j.Job), text) })
			j.wantFailure()
			lines := 0
			for line := range strings.Lines(logs(j.Job)) {
				// The end of the job repeats what has failed it.
				if strings.Contains(line, text) && strings.HasPrefix(line, "{") && !strings.Contains(line, "it is incomplete") {
					lines++
				}
			}
			if lines != 1 {
				t.Errorf("%d lines say so:\n%s", lines, logs(j.Job))
			}
		})
	}
}
