package main

import (
	"cmp"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// outcome says whether a job's data is stored.
type outcome struct {
	OK    bool   `json:"ok"`
	Error string `json:"error,omitempty"`
}

func outcomeOf(err error) outcome {
	if err != nil {
		return outcome{Error: err.Error()}
	}
	return outcome{OK: true}
}

func wantsJSON(cmd *cobra.Command) bool { return cmd.Flag("json").Value.String() == "true" }

// storing is the body of a command that waits for a mount's data to be stored.
func storing(store func(mountpoint string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		stored := showWait(cmd, "storing the job's data")
		err := store(args[0])
		stored()
		if wantsJSON(cmd) {
			return cmp.Or(err, printJSON(cmd, outcomeOf(err)))
		}
		return err
	}
}

// showWait counts the seconds of a long wait on a terminal, until done is called.
func showWait(cmd *cobra.Command, what string) (done func()) {
	out, ok := cmd.ErrOrStderr().(*os.File)
	if !ok || !term.IsTerminal(int(out.Fd())) {
		return func() {}
	}
	ended := make(chan struct{})
	var shown sync.WaitGroup
	shown.Go(func() {
		for seconds := 1; ; seconds++ {
			select {
			case <-time.After(time.Second):
				fmt.Fprintf(out, "\033[K%s: %d s\r", what, seconds)
			case <-ended:
				fmt.Fprint(out, "\033[K")
				return
			}
		}
	})
	return func() { close(ended); shown.Wait() }
}
