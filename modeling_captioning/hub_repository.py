"""Opens a repository on the Hub for writing. Only `private=False` lets anything become public."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id


def open_repository(repo_id: str, private: bool | None, token: bool | str | None, create_pr: bool = False) -> str:
    """Checks the repository, and makes it if need be. Returns its whole id."""
    repo_id, found = check_repository(repo_id, private, token, create_pr)
    if found is None:
        with _explained(repo_id):
            HfApi(token=token).create_repo(repo_id, private=private is not False, exist_ok=True)
        # If someone has made it meanwhile, `create_repo` keeps quiet about its visibility and about our rights.
        repo_id, _ = check_repository(repo_id, private, token, create_pr)
    return repo_id


def check_repository(
    repo_id: str, private: bool | None, token: bool | str | None, create_pr: bool = False
) -> tuple[str, Any]:
    """Refuses a token that cannot write, and a visibility other than the one asked for. Changes nothing.

    Returns the repository's whole id, and its `ModelInfo` if it exists.
    """
    validate_repo_id(repo_id)
    if token is False or not ((isinstance(token, str) and token) or get_token()):
        raise ValueError("Pushing needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN.")
    api, account = HfApi(token=token), None
    with _explained(repo_id):
        # The Hub rations `whoami`, so a push to an existing repository that is named in full does without it.
        if "/" not in repo_id:
            account = api.whoami()
            repo_id = f"{account['name']}/{repo_id}"
        try:
            found = api.model_info(repo_id)
        except RepositoryNotFoundError:
            if not _may_create(account or api.whoami(), repo_id.partition("/")[0]):
                raise PermissionError("the token has no write access there") from None
            return repo_id, None
        api.auth_check(found.id, write=not create_pr)
    if private is not False and not found.private:
        raise ValueError(
            f"{found.id} exists and is public, so nothing was sent. To let anyone read the model, add --public, or in "
            "Python private=False (hub_private_repo=False for a trainer). Or choose another name."
        )
    if private is False and found.private:
        raise ValueError(
            f"{found.id} exists and is private, so nothing was sent. Make it public in its settings on the Hub, which "
            "also publishes its history, or choose another name."
        )
    return found.id, found


def open_branch(api: HfApi, repo_id: str, revision: str | None) -> None:
    if revision and revision != "main" and not revision.startswith("refs/pr/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)


def _may_create(account: dict[str, Any], owner: str) -> bool:
    """False only where that is sure. The Hub has the last word when the repository is made."""
    access = (account.get("auth") or {}).get("accessToken") or {}
    if scopes := (access.get("fineGrained") or {}).get("scoped"):
        ours = (scope for scope in scopes if scope["entity"].get("name", owner).lower() == owner.lower())
        return any("write" in right for scope in ours for right in scope["permissions"])
    return access.get("role") != "read"


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        is_refusal = isinstance(error, HfHubHTTPError | PermissionError)
        remedy = "Check its name, and that your token may write to it." if is_refusal else "Check the connection."
        raise OSError(f"Cannot write to the repository {repo_id}: {reason}. {remedy}") from error
