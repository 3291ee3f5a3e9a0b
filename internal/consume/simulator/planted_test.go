package simulator

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// planted are edits of the scheduler's source, or of an operator's command in the model, and what the simulator says of each.
var planted = map[string]struct{ file, right, wrong, verdict string }{
	"bad messages with no key never spend an attempt": {
		"../scheduler/failure.go", "return !blocksQueue || ", "return true || !blocksQueue || ", "has not ended"},
	"a failing handler slows the waking of every key": {
		"../scheduler/turns.go", "s.begin(&claiming{limit: s.Turns - len(s.turns)})",
		`limit := s.Turns - len(s.turns)
		if s.handlersHeld() > 0 { // one a second, in the poll that comes at its start
			limit = max(1-s.now.Nanosecond()/3e8-len(s.turns), 0)
		}
		s.begin(&claiming{limit: limit})`,
		"is due, and no replica takes it"},
	"a rebuild leaves a waiting key's letters where they are": {
		"database.go", "l != nil && s.Rebuilding && !l.Blocks", "false", "overtakes"},
	"a cancel does not hold its key": {
		"database.go", "hold && first != nil", "false", "overtakes"},
	"a message is acked though storing it failed": {
		"../scheduler/store.go", "s.stall(q.messages[0], c.err)", "s.end(q, Result{Outcome: Stored})", "nothing of it has been committed"},
	"a message is acked though parking it failed": {
		"../scheduler/store.go", "case p.err != nil:", "case false:", "nothing of it has been committed"},
	"the key is not looked up again after storing": {
		"../scheduler/store.go", "q.cleared, q.keyWaits, q.probing = 0, false, false", "q.keyWaits, q.probing = false, false", "overtakes"},
	"the key is not looked up again after parking": {
		"../scheduler/store.go", "q.cleared = 0 //", "//", "overtakes"},
	"a turn goes on past a letter that holds its key": {
		"../scheduler/store.go", "} else if p.letter.Holds {", "} else if false {", "overtakes"},
	"a key that is running counts as free": {
		"../scheduler/store.go", "case waits:", "case waits && !running:", "overtakes"},
	"a stored message that fails again is deleted": {
		"../scheduler/scheduler.go", " && r.Outcome != Stored {", " {", "overtakes|has not ended"},
	"an outage spends an attempt": {
		"../scheduler/failure.go", "m.outages++", "m.Attempts++", "errors of its own"},
	"a frozen replica trusts what it knew": {
		"../scheduler/store.go", "NoLetterAsOf = l.at", "NoLetterAsOf = l.at.Add(time.Hour)", "after it was discarded"},
	"a bad build gives up a topic": {
		"../scheduler/failure.go", " && !s.isFailing(s.streaks[m.Handler])\n", "\n", "by a bad build"},
	"an error of ours counts as the owner's word": {
		"../scheduler/failure.go", " && r.ByOwner", "", "too soon|by a replay"},
	"a deadline parks": {
		"../scheduler/failure.go", "return hadAllTries\n", "return false\n", "and not given up"},
	"any replay gives up": {
		"../scheduler/failure.go", " && (!m.Replayed || m.Overdue)", "", "by a replay"},
	"a call in doubt is given up": {
		"process.go", "case d.note.exists:\n\t\treturn", "case false:\n\t\treturn", "is also given up"},
	"a window full of failing keys is never stored": {
		"../scheduler/failure.go", "case fourth && len(s.untried) == 0 && storable >= 0:", "case false:", "has not ended|has not finished"},
}

func TestEachPlantedBugIsCaught(t *testing.T) {
	if testing.Short() {
		t.Skip("it compiles the simulator once for each bug")
	}
	for name, bug := range planted {
		t.Run(name, func(t *testing.T) {
			path, err := filepath.Abs(bug.file)
			require.NoError(t, err)
			source, err := os.ReadFile(path)
			require.NoError(t, err)
			require.Equal(t, 1, strings.Count(string(source), bug.right), "the place for the bug has changed")

			edited, overlay := filepath.Join(t.TempDir(), "edited.go"), filepath.Join(t.TempDir(), "overlay.json")
			require.NoError(t, os.WriteFile(edited, []byte(strings.Replace(string(source), bug.right, bug.wrong, 1)), 0o600))
			replacements, err := json.Marshal(map[string]map[string]string{"Replace": {path: edited}})
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(overlay, replacements, 0o600))

			// It stops at the first failure. Two of the bugs take about a million faults to find, and which seeds find them changes with any edit.
			simulate := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-vet=off", ".", "-run", "Million", "-faults", "10000000")
			output, err := simulate.CombinedOutput()
			require.Error(t, err)
			assert.Regexp(t, `seed \d+: .*(`+bug.verdict+`)`, string(output))
		})
	}
}
