// Package checkpoint tests plan, convert, check and the examples as a user runs them.
package checkpoint

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestScripts(t *testing.T) {
	binary := jobtest.Binary(t)
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// lexfs STATUS ARGS... runs lexfs and expects that exit status.
			"lexfs": func(ts *testscript.TestScript, _ bool, args []string) {
				jobtest.Exits(ts, args[0], binary, args[1:]...)
			},
			// put FILE TEXT writes a file with Go's escapes and no final newline.
			"put": func(ts *testscript.TestScript, _ bool, args []string) {
				text, err := strconv.Unquote(`"` + args[1] + `"`)
				ts.Check(err)
				ts.Check(os.MkdirAll(filepath.Dir(ts.MkAbs(args[0])), 0o755))
				ts.Check(os.WriteFile(ts.MkAbs(args[0]), []byte(text), 0o644))
			},
			// written HOUR FILE... sets the files' times.
			"written": func(ts *testscript.TestScript, _ bool, args []string) {
				hour, err := strconv.Atoi(args[0])
				ts.Check(err)
				for _, name := range args[1:] {
					ts.Check(os.Chtimes(ts.MkAbs(name), time.Time{}, time.Date(2020, 1, 1, hour, 0, 0, 0, time.UTC)))
				}
			},
		},
	})
}
