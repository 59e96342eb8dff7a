"""Having the model write a program for a new problem, with a related entry's solution grafted."""

from dataclasses import replace

from kvgraft.errors import Denied, InvalidInput
from kvgraft_worker.library import answer_receipts, entries, prompts
from kvgraft_worker.library.attempts import Attempts, call_in
from kvgraft_worker.library.problems import Problem, as_list
from kvgraft_worker.library.programs import tracing
from kvgraft_worker.library.programs.sandbox import Rejected
from kvgraft_worker.library.results import Answer
from kvgraft_worker.library.storage.index import LibraryEntry
from kvgraft_worker.library.workspace import Workspace

_CALL_TOKENS = 64


def write(attempts: Attempts, example: LibraryEntry | None, question: str, most: int) -> Problem:
    """Have the model write a program, and then its call.

    With no example, as a comparison needs, the model is told what to write.
    """
    asked = question if example else question + prompts.WRITE_IT
    program = entries.program_in(
        attempts.run(example, asked, prompts.PROGRAM, most, until=lambda text: "```" in text)
    )
    cue = f"```python\n{program}\n```\n{prompts.CALL}"
    call = attempts.run(example, asked, cue, _CALL_TOKENS, until=lambda text: call_in(text) is not None)
    if (arguments := call_in(call)) is None:
        raise Rejected(f"the model wrote no call, but {call.strip()!r:.60}")
    try:
        return Problem(question, program, tuple(as_list(arguments, "arguments")))
    except InvalidInput as error:
        raise Rejected(str(error)) from None


def adapt(space: Workspace, attempts: Attempts, example: LibraryEntry, question: str, most: int) -> Answer:
    """Answer with a program that the model writes after an example.

    That the program runs proves nothing. Only a verifier of the caller's makes it an entry.
    """
    space.sandbox.require()
    space.store.require_verified(example)
    problem = write(attempts, example, question, most)
    output = tracing.solve(space.sandbox, problem.program, problem.arguments)
    reason = "the model wrote its program, and no verifier was given"
    if space.verifiers:
        try:
            with entries.adding(space) as session:
                outcome = session.add(replace(problem, answer=output), entries.author(space.worker))
                entry = session.known[str(outcome.entry)]
            receipt = answer_receipts.of_program(
                space.home, problem, output, example.id, entry, space.store.require_verified(entry)
            )
            return replace(attempts.answer(output, "adapted", entry.id), receipt=receipt, accepted=True)
        except (Rejected, Denied) as error:
            reason = f"the model wrote its program, which did not become an entry: {error}"
    receipt = answer_receipts.of_program(space.home, problem, output, example.id)
    return replace(attempts.answer(output, "adapted", example.id, reason=reason), receipt=receipt)
