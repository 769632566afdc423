package doctor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/mountctl"
)

// trialBytes is a few extents, so that some cross the network.
const trialBytes = 9<<20 + 1

// trial is a real job: on every node, if this is a scheduler's allocation.
func (e *exam) trial(ctx context.Context) {
	if e.failed {
		e.warn("not tried", "Put the failures above right, and run lexfs doctor again")
		return
	}
	where := "this node"
	advice := "Do as that says, or show it to the administrators"
	if e.several() && !e.readOnly {
		where = "every node"
		advice = "Every node needs FUSE, this lexfs at the same path, the backing directory, and TCP to the others: " +
			"try another --interface or --launcher"
	}
	try, did := e.tryWriting, "wrote a file through the mount and found it whole in the backing"
	if e.readOnly {
		try, did = e.tryListing, "listed the directory through the mount"
	}
	if err := try(ctx); err != nil {
		e.fail(fmt.Sprintf("on %s: %v", where, err), advice)
		return
	}
	e.ok("mounted on %s, %s", where, did)
}

// tryWriting does what lexfs run would, but in a directory of its own, out of the way of running jobs. That
// directory is as open to others as the backing is, since fusermount3 may count as another user there.
func (e *exam) tryWriting(ctx context.Context) error {
	info, err := os.Stat(e.Backing)
	if err != nil {
		return err
	}
	backing, err := os.MkdirTemp(e.Backing, "lexfs-doctor-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(backing)
	if err := os.Chmod(backing, 0o700|info.Mode()&(0o055|os.ModeSetgid)); err != nil {
		return err
	}
	data := make([]byte, trialBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	plan := e.Plan
	plan.Backing = backing
	if err := runJob(ctx, plan, e.noLauncher, `cat >"$0/trial"`, data); err != nil {
		return err
	}
	stored, err := os.ReadFile(filepath.Join(backing, "trial"))
	if err == nil && !bytes.Equal(stored, data) {
		err = errors.New("the file in the backing differs from what was written")
	}
	return err
}

func (e *exam) tryListing(ctx context.Context) error {
	state, err := os.MkdirTemp("", "lexfs-doctor-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(state)
	plan := e.Plan
	plan.State = cmp.Or(plan.State, state)
	return runJob(ctx, plan, true, `ls "$0"`, nil)
}

// runJob runs a script whose $0 is the mount.
func runJob(ctx context.Context, plan mountctl.Plan, alone bool, script string, input []byte) error {
	if alone {
		plan.LocalNodes, plan.Nodes, plan.Launcher = max(plan.LocalNodes, 1), 0, ""
	}
	var log, scriptLog bytes.Buffer
	plan.Job, plan.Stderr, plan.Log = "", &log, zerolog.Nop()
	// The job's rules could pass the trial's file through, and its ports may be in use.
	plan.Flags = slices.Concat(plan.Flags, []string{"--rules=", "--metrics=", "--pprof=false", "--log-level=error"})
	job, err := mountctl.Start(ctx, plan)
	if err == nil {
		mount := job.Dir
		if plan.LocalNodes > 0 {
			mount = job.Mounts[0]
		}
		cmd := job.Command([]string{"/bin/sh", "-c", script, mount})
		cmd.Stdin, cmd.Stderr = bytes.NewReader(input), &scriptLog
		failed := cmd.Run()
		_, lost := job.Stop()
		err = cmp.Or(lost, failed)
	}
	if err != nil {
		return errors.New(complaints(log.String() + scriptLog.String() + strings.TrimSuffix(err.Error(), "; any messages of its own are above")))
	}
	return nil
}

// complaints keeps the first few different lines of a log: the cause comes
// first, and every node may repeat it.
func complaints(log string) string {
	var lines []string
	for line := range strings.Lines(log) {
		if strings.HasPrefix(line, "lexfs: error: ") {
			continue // it repeats a JSON line
		}
		var entry struct{ Message, Error string }
		if json.Unmarshal([]byte(line), &entry) == nil {
			line = strings.Trim(entry.Message+": "+entry.Error, ": ")
		}
		if line = strings.TrimSpace(line); line != "" && len(lines) < 4 && !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return strings.Join(lines, "; ")
}
