package mountctl_test

import (
	"context"
	"errors"
	"log"

	"github.com/lexfs/lexfs/mountctl"
)

// Two simulated nodes share a file. In a scheduler's job, leave out LocalNodes to mount on all of its nodes.
func Example() {
	job, err := mountctl.Start(context.Background(), mountctl.Plan{Backing: "/scratch/run", LocalNodes: 2})
	if err != nil {
		log.Fatal(err)
	}
	failed := job.Command([]string{"sh", "-c", "echo one >$LEXFS_DIR/0/log; echo two >>$LEXFS_DIR/1/log"}).Run()
	if _, lost := job.Stop(); lost != nil || failed != nil {
		log.Fatal(errors.Join(lost, failed))
	}
}
